"""Where an inventory of nodes comes from."""
