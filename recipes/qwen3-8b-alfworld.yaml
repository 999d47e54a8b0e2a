# Qwen3-8B on ALFWorld, for one night on a 24 GB card. Planned to fit; not yet run on a GPU.
#
#   localrl run qwen3-8b-alfworld --smoke    # every stage in brief, before the night
#   localrl run qwen3-8b-alfworld
#
# The published run that this follows had 8 GPUs and a frontier teacher. This has one card and a scripted teacher,
# so expect less than its scores. The rates and sizes are ours, and are not tuned.

seed: 0

model:
  name: Qwen/Qwen3-8B
  lora_rank: 32 # The published run used 64, which plans at 1 GiB more, and so past 22.
  lora_alpha: 64
  max_length: 8192 # A whole episode of 70 steps. Set harness.window to trade what the model remembers for memory.
  token_budget: 4096

env:
  name: alfworld # The games are fetched on first use.
  max_steps: 70
  validation_tasks: 48
  workers: 4

agent:
  thinking: false # Thoughts make each step many times longer, and the scripted teacher has none to teach.
  max_reply_tokens: 48
  parallel: 8 # The KV cache of 8 full contexts fills the card. With vLLM, try 64.

sft:
  demonstrations: 1024 # On a small model, more of these helped more than anything else.
  learning_rate: 2e-4

grpo:
  steps: 150
  max_hours: 6 # SFT, evaluation and export come on top, and are untimed. Raise it later to go on.
  validate_every: 15
  tasks_per_step: 16
  group_size: 4 # Hindsight learns from each win alone, so the episodes go to more tasks.
  learning_rate: 2e-5
  step_credit: 1 # In a long episode, it tells the turns that mattered from the rest.
  rewards:
    success: {}
    harness_cost: {price: 0.1} # A small model's commits were mostly worth less than this, and its recalls far more.
    invalid_actions: {price: 0.01}
    useless_calls: {price: 0.01} # Or a lost model would do better to repeat a call than to try an action.

eval:
  tasks: 140 # All the seen games, and all 134 unseen ones.

export:
  to: [q4_k_m, q8_0, ollama, fp8] # Ollama takes the first.
