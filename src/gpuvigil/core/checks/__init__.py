"""Hardware checks. Each is one pure file, and `registry` lists them."""
