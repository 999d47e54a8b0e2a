"""The user's own environments: a class with tools, or a dataset of prompts."""
