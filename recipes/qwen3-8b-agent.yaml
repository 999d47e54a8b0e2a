# Qwen3-8B inside your own agent, for one night on a 24 GB GPU. Estimated to fit; not yet run on a GPU.
#
#   localrl init qwen3-8b-agent mine        # then replace mine/agent.py and mine/data/logs.jsonl
#   localrl check mine/recipe.yaml
#   localrl run mine/recipe.yaml --smoke    # a short trial of every stage
#   localrl run mine/recipe.yaml
#
# The rates and sizes are ours, and are not tuned. If your logged replies are sentences, add env.grader.

model:
  name: Qwen/Qwen3-8B
  max_length: 8192

env:
  name: agent
  file: examples/agent.py
  tasks: examples/logs.jsonl
  read_only: [search] # Your tools that change nothing.

agent:
  max_reply_tokens: 512

sft:
  data: examples/logs.jsonl
  learning_rate: 1e-4

grpo:
  steps: 100
  max_hours: 6 # SFT, evaluation and export take extra time, not yet measured. Raise it later to continue.
  learning_rate: 2e-5
  rewards:
    success: {}
    tool_cost: {price: 0.02, prices: {search: 0.1}} # A call pays if it adds more than this to the chance of a win.

eval:
  tasks: 100

export:
  to: [q4_k_m, ollama]
