"""The checks of a GPU's memory, clocks and versions."""
