# Your own agent and its logs: a 135M model is trained inside it, with a price on each search. Runs on a CPU.
#   localrl init own-agent mine    # then replace mine/agent.py and mine/data/logs.jsonl, and run mine/recipe.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 1024, gradient_checkpointing: false}
env: {name: agent, file: examples/agent.py, tasks: examples/logs.jsonl, read_only: [search]}
agent: {max_reply_tokens: 48}
sft: {data: examples/logs.jsonl, epochs: 2, batch_size: 4, accumulation: 1, learning_rate: 1e-3}
grpo:
  steps: 32
  tasks_per_step: 4
  group_size: 6
  learning_rate: 1e-4
  schedule: linear
  rewards: {success: {}, tool_cost: {prices: {search: 0.25}}}
eval: {}
export: {to: [q8_0, ollama]}
