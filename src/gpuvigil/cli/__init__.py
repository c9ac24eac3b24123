"""One file for each command. It parses options, calls `app` and prints the result."""
