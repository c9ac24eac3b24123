"""Changes the cluster: taints, cordons, conditions and Events."""
