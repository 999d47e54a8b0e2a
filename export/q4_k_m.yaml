# GGUF in 4 bits: the usual choice for a small card.
format: gguf
type: q4_k_m
bits: 4.9
max_kl_share: 0.35
