# Qwen3-8B on terminal tasks in a sandbox, for one night on a 24 GB GPU. Estimated to fit; not yet run on a GPU.
#
#   localrl run qwen3-8b-terminal --smoke                # a short trial of every stage; do this first
#   localrl run qwen3-8b-terminal                        # generated repair and file tasks
#   localrl run qwen3-8b-terminal env.tasks=my-tasks     # Harbor folders, or HumanEval or MBPP rows
#
# It needs bubblewrap, or Podman or Docker for tasks that have an image. The rates and sizes are ours, and are not
# tuned. The generated tasks are small, and an 8B model may soon win them all: the run says so when every advantage is
# zero. It can learn most from your own tasks.

seed: 0

model:
  name: Qwen/Qwen3-8B
  lora_rank: 32
  lora_alpha: 64
  max_length: 8192
  token_budget: 4096

env:
  name: terminal
  max_steps: 20
  validation_tasks: 16

agent:
  max_reply_tokens: 1024 # An edit can hold a whole file.
  parallel: 64 # A whole step's episodes. Each has a sandbox or a container, so lower it if RAM is short.

sft:
  demonstrations: 128 # The tasks' own solutions. With tasks that have none, use sft=null.
  learning_rate: 1e-4

grpo:
  steps: 100
  max_hours: 6 # SFT, evaluation and export take extra time, not yet measured. Raise it later to continue.
  validate_every: 10
  tasks_per_step: 8
  group_size: 8
  learning_rate: 2e-5
  rewards:
    success: {}
    harness_cost: {price: 0.05}
    invalid_actions: {price: 0.02}
    useless_calls: {price: 0.02} # Otherwise a losing model gains by repeating calls and not acting.

eval:
  tasks: 100

export:
  to: [q4_k_m, q8_0, ollama, fp8] # The Ollama build uses the first GGUF file.
