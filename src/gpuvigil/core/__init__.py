"""Values and decisions. No I/O and no clock: time is passed in."""
