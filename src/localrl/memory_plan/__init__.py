"""What a recipe needs of memory and disk, from the model's configuration alone."""
