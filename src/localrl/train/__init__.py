"""Advantages, packing and loss; the SFT and GRPO loops."""
