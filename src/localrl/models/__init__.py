"""Loading the policy and running it."""
