"""Checks that run before training."""
