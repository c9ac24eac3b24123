"""Decides whether each GPU is broken, and when it has recovered."""
