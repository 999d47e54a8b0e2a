"""An OpenAI-compatible endpoint that answers the harness's calls itself."""
