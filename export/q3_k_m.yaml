# GGUF in 3 bits, which loses much.
format: gguf
type: q3_k_m
bits: 4.0
max_kl_share: 0.5
