"""On-policy distillation. Start at `trainer.py`."""
