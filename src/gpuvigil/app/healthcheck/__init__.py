"""Runs `gpuvigil-healthcheck`, the health check for Slurm."""
