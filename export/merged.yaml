# An ordinary model folder in 16 bits, for transformers and vLLM.
format: merged
bits: 16
max_kl_share: 0.1
