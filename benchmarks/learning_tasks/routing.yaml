# A decision among tools. SFT is short, and sees the quarter of the demonstrations that were right by luck.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1536
  gradient_checkpointing: false

env: {name: tools, file: routing.py, expert: teacher, max_steps: 1, validation_tasks: 64}
agent: {max_reply_tokens: 32, max_invalid: 1, parallel: 64}
sft: {demonstrations: 192, batch_size: 4, accumulation: 1, learning_rate: 1e-3}
grpo: {steps: 12, tasks_per_step: 12, group_size: 4, temperature: 0.8}
eval: {tasks: 96}
