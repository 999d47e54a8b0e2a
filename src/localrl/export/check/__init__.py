"""Checks that each build behaves as the trained model does."""
