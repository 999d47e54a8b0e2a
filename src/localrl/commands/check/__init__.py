"""`localrl check`: a dry run of a recipe, which loads no weights."""
