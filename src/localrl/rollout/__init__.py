"""The episode loop, and the agents and the driver around it."""
