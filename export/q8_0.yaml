# GGUF in 8 bits, which is close to exact. The name 'gguf' means this one.
format: gguf
type: q8_0
bits: 8.5
max_kl_share: 0.1
