# GGUF in 5 bits, a little smaller.
format: gguf
type: q5_k_s
bits: 5.6
max_kl_share: 0.25
