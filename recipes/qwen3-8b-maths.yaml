# Qwen3-8B on maths with thinking, and a price on its tokens, for a 24 GB GPU. Estimated to fit; not yet run on a GPU.
#
#   localrl run qwen3-8b-maths --smoke                     # a short trial of every stage; do this first
#   localrl run qwen3-8b-maths env.tasks=problems.jsonl    # rows with a `question` or a `problem`, and an `answer`
#
# The rates and sizes are ours, and are not tuned. The model may already win most of GSM8K, which leaves GRPO only its
# thinking to shorten. It can learn most from problems that it solves about half of the time.

model:
  name: Qwen/Qwen3-8B
  max_length: 4096

env:
  name: prompts
  tasks: openai/gsm8k:main:train
  held_out: 0.05

agent:
  thinking: true
  max_reply_tokens: 3072 # Thinking counts. A reply that is cut off loses.

grpo:
  steps: 100
  max_hours: 6 # Evaluation and export take extra time, not yet measured. Raise it later to continue.
  tasks_per_step: 4
  learning_rate: 2e-5
  rewards:
    success: {}
    token_cost: {price: 1e-4} # 1,000 tokens cost a tenth of a win.

eval:
  tasks: 100
  temperature: 0.6 # Qwen advises against greedy decoding with thinking.

export:
  to: [q4_k_m, ollama]
