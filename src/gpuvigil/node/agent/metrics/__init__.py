"""Builds the agent's metrics page."""
