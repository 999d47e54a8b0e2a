"""From prompt ids to reply ids."""
