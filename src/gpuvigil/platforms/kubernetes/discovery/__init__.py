"""Finds the GPU nodes of a cluster, and their exporters and agents."""
