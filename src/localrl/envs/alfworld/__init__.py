"""The ALFWorld text games."""
