# GGUF in 16 bits, to quantize yourself.
format: gguf
type: f16
bits: 16
max_kl: 0.1
