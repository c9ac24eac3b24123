"""Runs `gpuvigil demo` on a simulated fleet."""
