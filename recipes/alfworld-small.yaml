# Every stage on real ALFWorld games, at a size that a CPU finishes. It shows the path works, and learns little.
#
#   pip install '.[alfworld]'    # the games are fetched on first use
#   localrl run alfworld-small

seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 2048
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: alfworld
  max_steps: 24 # The published runs allow 70.

agent:
  max_reply_tokens: 16
  max_invalid: 3

sft:
  demonstrations: 32
  accumulation: 1
  learning_rate: 1.5e-3

grpo:
  steps: 2
  tasks_per_step: 2
  group_size: 4
  learning_rate: 1e-4
  kl: 0.01
  rewards: # EvoHarness-RL's full reward, in which a call costs only the step that it takes.
    success: {weight: 10}
    step_efficiency: {}
    diversity: {}
    repeats: {price: 0.1, limit: 10}
    invalid_actions: {price: 0.1}

eval:
  tasks: 2

export:
  to: [merged, gguf]
  play: 1
