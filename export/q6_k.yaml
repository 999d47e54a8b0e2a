# GGUF in 6 bits.
format: gguf
type: q6_k
bits: 6.6
max_kl: 0.15
