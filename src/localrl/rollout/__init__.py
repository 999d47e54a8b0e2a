"""The episode loop (`loop.py`), and the runner, scheduler and engine that drive it."""
