"""Parsers and writers for the formats of outside systems. They do no I/O."""
