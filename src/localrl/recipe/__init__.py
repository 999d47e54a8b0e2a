"""Recipe schema, overrides and lookup."""
