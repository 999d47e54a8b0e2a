"""`localrl doctor`."""
