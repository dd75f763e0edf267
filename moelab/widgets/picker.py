"""The control that picks a trace's text."""

from typing import Any

import ipywidgets

from moelab.traces.integers import as_int
from moelab.widgets.text import printable

_LISTED = 200  # the most texts, and the most labels, that the dropdown lists


def text_control(labels: tuple[str, ...]) -> ipywidgets.Widget:
    """Its value is -1 for the whole trace, or else what `RoutingTrace.text` takes."""
    distinct = list(dict.fromkeys(labels))
    listed: list[int | str] = [-1]
    if 1 < len(labels) <= _LISTED:
        listed += range(len(labels))
    if len(distinct) <= _LISTED and 1 < len(distinct) < len(labels):
        listed += distinct
    return _Number(labels) if len(labels) > 1 and len(listed) == 1 else _Menu(labels, listed)


class _Menu(ipywidgets.Dropdown):
    """A text that code asks for joins the list if it is not there."""

    def __init__(self, labels: tuple[str, ...], listed: list[int | str]) -> None:
        self._labels, self._listed = labels, listed
        super().__init__(options=[self._option(which) for which in listed], description="text")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value" and value is not None:
            if not isinstance(value, str):
                value = as_int("text", value, -1, len(self._labels) - 1)
            elif value not in self._listed:
                value = _resolve(self._labels, value)
            if value not in self._listed:
                self._listed.append(value)
                self.options = [self._option(which) for which in self._listed]
        super().__setattr__(name, value)

    def _option(self, which: int | str) -> tuple[str, int | str]:
        if isinstance(which, str):
            return f"every “{printable(which)}”", which
        return "all" if which == -1 else f"{which}: {printable(self._labels[which])}", which


class _Number(ipywidgets.BoundedIntText):
    """For more texts than a list can show."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self._labels = labels
        super().__init__(-1, -1, len(labels) - 1, description="text (-1: all)")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value" and isinstance(value, str):
            value = _resolve(self._labels, value)
            if isinstance(value, str):
                raise ValueError(
                    f"with over {_LISTED} labels, text must name one text, got {value!r}, which several "
                    f"share; use explore(trace.text({value!r}))"
                )
        super().__setattr__(name, value)


def _resolve(labels: tuple[str, ...], label: str) -> int | str:
    """-1 if every text has the label, the index if one has, and otherwise the label itself."""
    count = labels.count(label)
    if not count:
        raise ValueError(f"text must be an index or one of the labels {labels[:20]}, got {label!r}")
    return -1 if count == len(labels) else labels.index(label) if count == 1 else label
