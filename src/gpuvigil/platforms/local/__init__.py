"""The platform for this host alone."""
