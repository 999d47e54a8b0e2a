# Your own prompts and reward: single-turn GRPO on a file of questions. Runs on a CPU.
#
#   localrl init own-prompts mine    # then edit mine/data/sums.jsonl and mine/reward_fns/brevity.py
#   localrl run mine/recipe.yaml

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 256
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: prompts
  tasks: examples/sums.jsonl # A reply wins if it matches the `answer` column. Or grade with a function: env.verdict.
  held_out: 0.3

agent:
  max_reply_tokens: 24

grpo:
  steps: 12
  tasks_per_step: 4
  group_size: 8
  learning_rate: 3e-4
  schedule: linear
  rewards:
    success: {}
    brevity: {file: examples/brevity.py}

eval: {}
