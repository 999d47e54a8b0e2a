"""What can write an episode's replies: a local model, an endpoint or a scripted expert."""
