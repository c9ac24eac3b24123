"""The values that all other modules pass to each other."""
