# Llama 3.1 8B on ALFWorld, for one night on a 24 GB GPU. Estimated to fit; not yet run on a GPU.
#
#   hf auth login                               # after accepting the licence on the model's page
#   localrl run llama3.1-8b-alfworld --smoke    # a short trial of every stage; do this first
#   localrl run llama3.1-8b-alfworld
#
# It is qwen3-8b-alfworld with a gated model, whose licence also binds what you export. The rates and sizes are not tuned.

seed: 0

model:
  name: meta-llama/Llama-3.1-8B-Instruct
  lora_rank: 32 # Twice the rank needs an estimated 1 GiB more.
  lora_alpha: 64
  max_length: 8192 # A whole episode of 70 steps. Set harness.window to trade what the model remembers for memory.
  token_budget: 4096

env:
  name: alfworld # The games are fetched on first use.
  max_steps: 70
  validation_tasks: 48
  workers: 4

agent:
  max_reply_tokens: 48
  parallel: 64 # A whole step's episodes. Those that the KV pool has no room for wait their turn.

sft:
  demonstrations: 1024 # On a small model, more of these helped more than anything else.
  learning_rate: 2e-4

grpo:
  steps: 150
  max_hours: 6 # SFT, evaluation and export take extra time, not yet measured. Raise it later to continue.
  validate_every: 15
  tasks_per_step: 16
  group_size: 4 # Small groups cover more tasks, and hindsight learns from a single win.
  learning_rate: 2e-5
  step_credit: 1 # A per-turn advantage, which finds the turns that mattered in a long episode.
  rewards:
    success: {}
    harness_cost: {price: 0.1} # A small model's commits were mostly worth less than this, and its recalls far more.
    invalid_actions: {price: 0.01}
    useless_calls: {price: 0.01} # Otherwise a losing model gains by repeating calls and not acting.

eval:
  tasks: 140 # All the seen games, and all 134 unseen ones.

export:
  to: [q4_k_m, q8_0, ollama, fp8] # The Ollama build uses the first GGUF file.
