"""`python -m moelab notebooks [DIR]` copies the notebooks, and the manual they link to, into a folder."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from moelab.extras import EXTRAS, advice
from moelab.traces.format import replacing

PACKAGE = Path(__file__).parent
MANUAL = ("notebooks/*.ipynb", "docs/**/*.*")


def find_manual() -> Path:
    """A wheel holds it in moelab/manual, and a checkout beside the package."""
    for folder in (PACKAGE / "manual", PACKAGE.parent):
        if (folder / "notebooks" / "01_start_here.ipynb").is_file():
            return folder
    raise FileNotFoundError(f"the moelab in {PACKAGE} has none: install it from a wheel or a clone")


def copy_manual(source: Path, target: Path) -> tuple[list[Path], list[Path]]:
    """The files that were written, and those that were there already with other content, and stay."""
    written, kept = [], []
    for name in sorted(path.relative_to(source) for pattern in MANUAL for path in source.glob(pattern)):
        if any(part.startswith((".", "__")) for part in name.parts):  # Jupyter's checkpoints, Python's caches
            continue
        content, path = (source / name).read_bytes(), target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(path):
            with replacing(path) as draft:
                draft.write_bytes(content)
            written.append(name)
        elif not path.is_file() or path.read_bytes() != content:
            kept.append(name)
    return written, kept


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m moelab", epilog="To time kernels: python -m moelab.bench"
    )
    about = "Copy the notebooks and the manual into a folder. No file is ever overwritten."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "notebooks", help=about, description=about
    )
    command.add_argument(
        "folder", nargs="?", default="moelab-notebooks", metavar="DIR", help="default: %(default)s"
    )
    folder = Path(os.path.expanduser(parser.parse_args(argv).folder))
    try:
        written, kept = copy_manual(find_manual(), folder)
    except OSError as error:
        sys.exit(f"cannot copy the notebooks into {folder}: {error}")

    print(f"Files written into {folder}: {len(written)}")
    if kept:
        print(
            "These differ from moelab's and were kept. To get moelab's, move yours away and run this again:"
        )
        print(*(f"  {folder / name}" for name in kept), sep="\n")
    if not all(map(importlib.util.find_spec, EXTRAS["notebooks"].split())):
        print(f"To run them you need {advice('notebooks')}")
    print(f'Start with notebooks/01_start_here.ipynb in: python -m jupyterlab "{folder}"')


if __name__ == "__main__":
    main()
