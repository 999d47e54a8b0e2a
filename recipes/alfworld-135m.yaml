# SmolLM2-135M on the real ALFWorld games. It takes about three hours on one CPU core, in float32.
#
#   pip install '.[gguf,alfworld]'    # the games are fetched on first use
#   localrl run alfworld-135m

seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 3072
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: alfworld
  max_steps: 40 # The published runs allow 70. Harness calls count as steps.
  admissible_commands: false # The model must work out what it can do.
  validation_tasks: 40 # Kept out of training, to tune on and to choose the step that is kept.

agent:
  max_reply_tokens: 16
  max_invalid: 3

sft:
  demonstrations: 640 # Each is trained on once.
  accumulation: 1
  learning_rate: 1e-3

grpo:
  steps: 6
  tasks_per_step: 12
  group_size: 2 # Small groups cover more tasks, and hindsight learns from a single win.
  updates_per_step: 3
  temperature: 0.6 # At 1, so small a model wanders, and a step takes nearly twice as long.
  learning_rate: 1.5e-4
  schedule: linear
  validate_every: 6
  rewards:
    success: {}
    harness_cost: {price: 0.2} # Above what a commit is worth to this model, and far below a recall.
    invalid_actions: {price: 0.01}
    useless_calls: {price: 0.01} # Otherwise a losing model gains by repeating calls and not acting.

eval:
  tasks: 140 # All the seen games, and all 134 unseen ones.

export:
  to: [q8_0]
  play: 1
  check_tokens: 1024
