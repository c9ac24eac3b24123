"""Reads kernel logs and DCGM's logs."""
