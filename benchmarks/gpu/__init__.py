"""The acceptance run for a GPU."""
