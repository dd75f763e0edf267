"""The argument checks that several plots share."""

from collections.abc import Mapping


def check_result(name: str, value: object, kind: type, source: str) -> None:
    """`source` is the function that returns a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a result of {source}, got {type(value).__name__}")


def check_named(name: str, value: object, things: str, most: int) -> None:
    """A dict of 1 to `most` entries, each of which gets a colour of its own."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict of named {things}, got {type(value).__name__}")
    if not 1 <= len(value) <= most:
        raise ValueError(f"{name} must hold 1 to {most} {things}, got {len(value)}")
