# A 135M model learns to propose its own scaffolds, and to play under them. Half an hour on a CPU.
#
#   localrl run household-scaffolds

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: household
  houses: 4

agent:
  max_reply_tokens: 10
  max_invalid: 3
  parallel: 48

sft:
  demonstrations: 160
  batch_size: 3
  accumulation: 1
  learning_rate: 1.5e-3
  scaffolds: # A model this small must be shown the form. The expert makes the harness calls that a scaffold names.
    - {memory: recall where the item is}
    - {strategy: search each place in turn}
    - {order: "commit to each subgoal, recall, then track the item"}

grpo:
  steps: 8
  tasks_per_step: 3
  group_size: 3 # For the last scaffold and each of three proposals, so 36 rollouts a step.
  learning_rate: 2.5e-4
  schedule: linear
  scaffolding: {proposals: 3, max_tokens: 24}
  rewards:
    success: {}
    harness_cost: {price: 0.25}

eval:
  tasks: {seen: 48, unseen: 0}
  models: [grpo]
