# Qwen3-8B on short ALFWorld games, for a free Colab T4. Estimated to fit; not yet run on a GPU.
#
#   localrl run qwen3-8b-t4 --smoke
#   localrl run qwen3-8b-t4 --out /content/drive/MyDrive/agent    # on Drive, it resumes after a disconnect
#
# A T4 has 15 GiB, no bfloat16 and a fraction of a 4090's speed, and Colab ends a session within hours. So episodes,
# batches and evaluation are all smaller than in qwen3-8b-alfworld, and scores cannot be compared with its scores.

seed: 0

model:
  name: Qwen/Qwen3-8B
  lora_rank: 16
  lora_alpha: 32
  optimizer: adamw_8bit # It also halves each checkpoint that goes to Drive.
  max_length: 3072
  token_budget: 2048

env:
  name: alfworld # The games are fetched on first use.
  max_steps: 30 # Tasks that need a long search are lost.
  validation_tasks: 16
  workers: 2

agent:
  thinking: false # Reasoning makes each step many times longer, and the scripted teacher has none to teach.
  max_reply_tokens: 48
  parallel: 8

sft:
  demonstrations: 256 # On a small model, more of these helped more than anything else.
  learning_rate: 2e-4

grpo:
  steps: 60
  max_hours: 2 # Raise it in a later session to continue.
  validate_every: 10
  tasks_per_step: 4
  group_size: 4
  learning_rate: 2e-5
  step_credit: 1 # A per-turn advantage, which finds the turns that mattered in a long episode.
  rewards:
    success: {}
    harness_cost: {price: 0.1} # A small model's commits were mostly worth less than this, and its recalls far more.
    invalid_actions: {price: 0.01}
    useless_calls: {price: 0.01} # Otherwise a losing model gains by repeating calls and not acting.

eval:
  tasks: 32

# There is no export section: its working files, of about 40 GB, would not fit a free Drive. Build on the local disk:
#   localrl export /content/drive/MyDrive/agent --to q4_k_m,ollama --out /content/export
