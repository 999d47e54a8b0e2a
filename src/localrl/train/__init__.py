"""The training stages: SFT, distillation, GRPO and the verifier."""
