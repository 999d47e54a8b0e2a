"""Choosing among candidates: what a verifier is asked, and who meets whom."""
