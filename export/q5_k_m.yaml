# GGUF in 5 bits.
format: gguf
type: q5_k_m
bits: 5.7
max_kl_share: 0.25
