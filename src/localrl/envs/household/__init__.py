"""A built-in, seeded world of short errands."""
