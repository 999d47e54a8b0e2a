# Distils a verifier for a half-trained 135M model, and compares ways to verify. Under an hour on a CPU.
#
#   localrl run household-verifier

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 1024
  token_budget: 1024
  gradient_checkpointing: false

env:
  name: household
  houses: 4

agent:
  max_reply_tokens: 10
  max_invalid: 3
  parallel: 48

sft: # Short on purpose: a policy that makes no mistakes has nothing to gain from a verifier.
  demonstrations: 64
  batch_size: 2
  accumulation: 1
  learning_rate: 1.0e-3

verifier: # The teacher is the household's expert, which gives scores and no reasons.
  tasks: 64
  test_tasks: 16
  candidates: 4
  max_tokens: 10
  accumulation: 1
  learning_rate: 1.0e-3

eval:
  tasks: {seen: 48, unseen: 0}
  temperature: 1.0
  models: [sft]
  harnesses:
    alone: {}
    listwise: {verify: {candidates: 4, max_tokens: 10, method: listwise}}
    pointwise: {verify: {candidates: 4, max_tokens: 10, method: pointwise}}
    one-token: {verify: {candidates: 4, method: pairs, reasoning: false}}
    distilled-pairs: {verify: {candidates: 4, max_tokens: 10, method: pairs, by: adapter}}
    distilled-pivots: {verify: {candidates: 4, max_tokens: 10, pivots: 1, by: adapter}}
    expert: {verify: {candidates: 4, by: expert}}
    retry: {attempts: {retries: 1, summary_tokens: 16}}
