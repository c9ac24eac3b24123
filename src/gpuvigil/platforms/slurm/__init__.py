"""The platform for Slurm, on bare metal or on Kubernetes."""
