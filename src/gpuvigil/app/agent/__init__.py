"""Starts `gpuvigil agent`."""
