"""What looks at the host that it runs on."""
