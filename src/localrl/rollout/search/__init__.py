"""Ways to spend more samples on a turn or on a task, and keep the best."""
