"""Keeps the ledger in a ConfigMap, and elects a leader with a Lease."""
