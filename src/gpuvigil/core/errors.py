"""The errors that commands report to the user."""

from collections.abc import Iterable


class InputError(Exception):
    """The user's input cannot be used. The message says why, for the user to read."""


class PlatformError(Exception):
    """An action on the platform failed. The message says what failed and why."""


class TemporaryError(InputError):
    """An error that may go away by itself, such as a port in use or a network that is not up."""


def no_such(kind: str, name: str, names: Iterable[str], hint: str) -> InputError:
    """Return the error for an unknown name. `hint` is used if no other name is like it."""
    # Only commands need the library, and the agent must stay small.
    import difflib

    nearest = difflib.get_close_matches(name, sorted(names), n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else hint
    return InputError(f"there is no {kind} named {name}. {hint}")
