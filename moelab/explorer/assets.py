"""The JavaScript and CSS in `static/`, joined into the single texts that a widget or a report holds."""

import re
from pathlib import Path

STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def script(entry: str) -> str:
    """One ES module: `entry` after all that it imports. So no two files may share a top-level name."""
    joined: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in joined:
            source = (STATIC / name).read_text(encoding="utf-8")
            for imported in _IMPORT.findall(source):
                add(imported)
            joined[name] = _IMPORT.sub("", source)

    add(entry)
    return "\n".join(joined.values())


def style(name: str) -> str:
    return "\n".join((STATIC / each).read_text(encoding="utf-8") for each in ("theme.css", name))
