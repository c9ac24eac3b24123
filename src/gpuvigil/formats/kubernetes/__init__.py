"""The fields of Kubernetes objects that we read. The decoder skips all other fields."""
