"""A Kubernetes cluster as an inventory, and the ways to reach its exporters.

`inventory` and what it imports are pure. The other modules do I/O.
"""
