# A 135M model learns household errands, then learns to ask only when it must. Minutes on a CPU.
#
#   localrl run quickstart

seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false # This model is small enough to keep its activations, which is faster.

env:
  name: household

agent:
  max_reply_tokens: 10 # Commands are two to five words.
  max_invalid: 3
  parallel: 60

harness:
  mode: inline

sft:
  demonstrations: 256
  batch_size: 4
  accumulation: 1
  learning_rate: 1.5e-3 # High, as suits a small model and a short run. An 8B model wants about 2e-4.

grpo:
  steps: 8
  tasks_per_step: 12
  group_size: 2 # Small groups cover more tasks, and hindsight learns from a single win.
  updates_per_step: 3
  learning_rate: 4e-4
  schedule: linear # Late steps learn from a few rare losses. At the full rate, each would undo earlier learning.
  rewards:
    success: {}
    harness_cost: {price: 0.25} # A call must be this likely to change the next actions, or hindsight removes it.

eval:
  tasks: {seen: 120, unseen: 24}

export:
  to: [merged, gguf]
  play: 1
  check_tokens: 1024
