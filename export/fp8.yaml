# FP8 in the compressed-tensors format, for vLLM: a scale for each output channel, and dynamic activations.
format: fp8
bits: 9.8 # The embeddings and the head stay in 16 bits.
max_kl_share: 0.25
