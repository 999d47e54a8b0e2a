"""What each command does. `api.py` and `cli/` are thin layers over these."""
