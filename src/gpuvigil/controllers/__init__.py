"""Carries decisions out through a platform, and keeps the ledger."""
