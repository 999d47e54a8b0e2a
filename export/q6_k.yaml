# GGUF in 6 bits.
format: gguf
type: q6_k
bits: 6.6
max_kl_share: 0.15
