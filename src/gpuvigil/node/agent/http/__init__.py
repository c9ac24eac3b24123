"""The agent's HTTP routes, TLS and basic auth."""
