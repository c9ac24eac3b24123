"""The platform for Kubernetes."""
