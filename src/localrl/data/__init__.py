"""Training conversations: reading and tokenizing them."""
