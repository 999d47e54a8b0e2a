"""The agent's workspace: belief, progress and experience."""
