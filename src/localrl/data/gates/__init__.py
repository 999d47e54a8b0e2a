"""Decides which conversations are fit to learn from, and says why."""
