"""What looks at many nodes."""
