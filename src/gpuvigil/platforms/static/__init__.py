"""The platform for targets that the user lists."""
