"""The Ollama build, and the Ollama that it is checked in or registered with."""
