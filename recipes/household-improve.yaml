# A model that was never shown `put` errands is served, and learns them from its logs. On a CPU.
#
#   localrl improve household-improve --rounds 2
#   localrl serve runs/household-improve

seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: household
  validation_tasks: 96 # Used to allocate data and promote models. The held-out tasks of `eval` are only reported.

agent:
  max_reply_tokens: 10
  max_invalid: 3
  parallel: 60

sft: # The model to start from.
  demonstrations: 176
  mixture: {put: 0}
  batch_size: 4
  accumulation: 1
  learning_rate: 1.5e-3

eval:
  tasks: {seen: 120, unseen: 0}

improve:
  tasks: 24
  examples: 24
  expert: true # It stands in for a larger model, and is given the tasks that ours loses.
  batch_size: 2
  accumulation: 1
  learning_rate: 4e-4
