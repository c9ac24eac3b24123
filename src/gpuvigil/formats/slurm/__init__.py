"""Reads what Slurm prints, and writes our drain reason."""
