# Your own tools: a 135M model learns to work a refund desk, written as one small class. Runs on a CPU.
#
#   localrl init own-tools mine    # then edit mine/refunds.py
#   localrl run mine/recipe.yaml

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1536
  gradient_checkpointing: false

env:
  name: tools
  file: examples/refunds.py
  expert: teacher # A small model needs to be shown the calls. A large one can start with sft=null.
  max_steps: 3

agent:
  max_reply_tokens: 48
  max_invalid: 2

harness:
  mode: inline # Adds a memory, with four tools of its own. Remove this section to train on your prompt alone.

sft:
  demonstrations: 192
  batch_size: 4
  accumulation: 1
  learning_rate: 1e-3 # High, as suits a small model and a short run. An 8B model wants about 2e-4.

grpo:
  steps: 8
  tasks_per_step: 4
  group_size: 6
  learning_rate: 1e-4
  schedule: linear

eval:
  tasks: 60

export:
  to: [q8_0, ollama]
  check_tokens: 1024
