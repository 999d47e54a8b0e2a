# GGUF in 5 bits, a little smaller.
format: gguf
type: q5_k_s
bits: 5.6
max_kl: 0.25
