"""Small clients for outside systems."""
