class InputError(Exception):
    """Something that the user gave cannot be used. The message is written for them."""


class PlatformError(Exception):
    """The message says what could not be done, and why."""


class TemporaryError(InputError):
    """The same input may work later, as when a port is taken or the network is not up."""
