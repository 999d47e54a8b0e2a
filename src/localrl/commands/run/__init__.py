"""`localrl run`: the stages of a recipe."""
