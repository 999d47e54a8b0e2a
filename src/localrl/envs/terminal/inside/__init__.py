"""Programs that run in a sandbox. They go in as text, and those in Python import only the standard library."""
