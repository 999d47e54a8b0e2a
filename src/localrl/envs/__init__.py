"""Environments and their scripted experts."""
