"""What to tell a user who lacks an optional package."""

from collections.abc import Iterator
from contextlib import contextmanager

# As in pyproject.toml.
EXTRAS = {
    "notebooks": "jupyterlab matplotlib ipywidgets anywidget",
    "transformers": '"transformers>=5.17,<6"',
}


def advice(extra: str) -> str:
    """It names the packages, since asking pip for moelab by name could fetch someone else's."""
    return f"moelab's {extra!r} extra: pip install {EXTRAS[extra]}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. This needs {advice(extra)}", name=error.name) from error
