# A decision among tools. SFT sees the third of the demonstrations that were right by luck.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1536
  gradient_checkpointing: false

env: {name: tools, file: returns.py, expert: teacher, max_steps: 2, validation_tasks: 64}
agent: {max_reply_tokens: 32, max_invalid: 1, parallel: 64}
sft: {demonstrations: 288, batch_size: 4, accumulation: 1, learning_rate: 1e-3}
grpo: {steps: 24, tasks_per_step: 4, group_size: 4}
eval: {tasks: 96}
