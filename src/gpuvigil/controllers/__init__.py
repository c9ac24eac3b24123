"""Carries out repairs and quarantines through a platform, and records them in the ledger."""
