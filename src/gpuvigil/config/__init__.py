"""Typed settings. Each default is written here, once."""
