"""Choosing among candidates: a verifier's questions, and the pairing of its duels."""
