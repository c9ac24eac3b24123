"""One folder for each platform: Kubernetes, Slurm, this host, and a list of targets."""
