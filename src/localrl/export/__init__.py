"""Builds of the trained model for other runtimes."""
