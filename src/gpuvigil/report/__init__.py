"""Formats reports, status and metrics for people and for programs."""
