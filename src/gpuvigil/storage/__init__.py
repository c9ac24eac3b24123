"""Reads and writes what a watch must remember after a restart."""
