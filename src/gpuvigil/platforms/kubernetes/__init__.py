"""A Kubernetes cluster as an inventory, and the ways to reach its exporters.

`config`, `credentials`, `api`, `reach` and `cluster` do I/O. The other modules are pure.
"""
