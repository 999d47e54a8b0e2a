"""Finds what a command is pointed at, and loads it."""
