"""Decides what to restart and what to quarantine, within the budgets."""
