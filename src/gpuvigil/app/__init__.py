"""Builds each command's parts from its Config, and runs them."""
