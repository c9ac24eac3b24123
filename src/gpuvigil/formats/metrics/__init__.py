"""Reads and writes metrics pages, and reads dcgm-exporter's settings."""
