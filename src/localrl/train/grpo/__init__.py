"""GRPO. Start at `trainer.py`."""
