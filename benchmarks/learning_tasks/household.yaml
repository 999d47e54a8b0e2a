# The quickstart's errands, after an SFT that is stopped early.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false

env: {name: household, validation_tasks: 48}
agent: {max_reply_tokens: 10, max_invalid: 3, parallel: 64}
harness: {mode: inline}
sft: {demonstrations: 256, max_steps: 20, batch_size: 4, accumulation: 1, learning_rate: 1.5e-3}
grpo: {steps: 16, tasks_per_step: 4, group_size: 4}
eval: {tasks: {seen: 64}}
