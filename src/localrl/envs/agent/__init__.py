"""The user's own agent, which runs unchanged against an OpenAI-compatible endpoint of ours."""
