"""Checks many nodes: once for `audit`, and again and again for `watch`."""
