# Experimental: Qwen3.5-9B on ALFWorld, for a 24 GB GPU. Estimated to fit; not yet run on a GPU.
#
#   localrl run qwen3.5-9b-alfworld --smoke    # a short trial of every stage; do this first
#   localrl run qwen3.5-9b-alfworld
#
# For Ornith-1.0-9B, which has the same architecture, set model.name.
# Unsloth advises against 4 bits for this family, and in 16 bits it does not fit. Its linear attention cannot share
# prefixes, so the sampler reads the whole context again on every turn. Expect far fewer steps in a night.

seed: 0

model:
  name: Qwen/Qwen3.5-9B # Only its text model is loaded, trained and exported.
  lora_rank: 16 # By the memory estimate, 32 also fits.
  lora_alpha: 32
  max_length: 8192
  token_budget: 4096

env:
  name: alfworld # The games are fetched on first use.
  max_steps: 70
  validation_tasks: 48
  workers: 4

agent:
  thinking: false # Reasoning makes each step many times longer, and the scripted teacher has none to teach.
  preserve_thinking: true # An episode then trains as one sequence. A harness.window would split it again.
  max_reply_tokens: 48
  parallel: 16 # Only one layer in four has a KV cache.

sft:
  demonstrations: 512 # On a small model, more of these helped more than anything else.
  learning_rate: 2e-4

grpo:
  steps: 150
  max_hours: 6 # SFT, evaluation and export take extra time, not yet measured. Raise it later to continue.
  validate_every: 10
  tasks_per_step: 8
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
