"""A small client for the API server."""
