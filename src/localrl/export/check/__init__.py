"""Proof that a build is the trained model."""
