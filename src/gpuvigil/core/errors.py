class InputError(Exception):
    """The user's input cannot be used. The message says why, for the user to read."""


class PlatformError(Exception):
    """An action on the platform failed. The message says what failed and why."""


class TemporaryError(InputError):
    """An error that may go away by itself, such as a port in use or a network that is not up."""
