# GGUF in 16 bits, to quantize yourself.
format: gguf
type: f16
bits: 16
max_kl_share: 0.1
