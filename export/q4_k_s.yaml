# GGUF in 4 bits, a little smaller.
format: gguf
type: q4_k_s
bits: 4.7
max_kl_share: 0.35
