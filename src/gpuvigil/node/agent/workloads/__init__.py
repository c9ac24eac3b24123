"""Finds the pods and Slurm jobs that use each GPU."""
