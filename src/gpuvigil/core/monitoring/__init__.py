"""Decides whether each GPU is monitored, and names the cause if it is not."""
