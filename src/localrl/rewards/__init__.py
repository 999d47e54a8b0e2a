"""Loading and combining reward functions."""
