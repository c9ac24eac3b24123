"""One file a command: parse, wire up, print."""
