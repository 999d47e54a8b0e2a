# SmolLM2-135M plays household errands, and learns from what SmolLM2-360M expects of its replies. On a CPU.
#
#   localrl run household-distill
#
# This teacher has not been trained for the errands, so the KL falls and success does not rise.
# To pass on a skill, give it an adapter that has one.

seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: household

agent:
  max_reply_tokens: 16
  max_invalid: 2

distill:
  teacher:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
    quantization: none
  steps: 16
  tasks_per_step: 6
  learning_rate: 4e-4
