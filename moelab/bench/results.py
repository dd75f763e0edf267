"""A run's JSON file, and the stored runs."""

import json
import os
from pathlib import Path

from moelab.bench.tables import EXPERT_SUITES, SUITES, Results, report
from moelab.checks import check_choice
from moelab.traces.format import replacing

FORMAT, VERSION = "moelab-bench", 1
MAX_FILE_BYTES = 64 * 2**20
STORED = {suite: Path(__file__).with_name(f"h100_{suite}.json") for suite in SUITES if suite != "placement"}
STORED |= {"tail": STORED["sampling"], "quantized_dense": STORED["quantized"]}
STORED |= dict.fromkeys(EXPERT_SUITES, Path(__file__).with_name("h100.json"))


def load_results(path: str | os.PathLike[str] | None = None, *, suite: str | None = None) -> Results:
    """Read what `python -m moelab.bench` saved, or with no path a GPU's run that ships with the package.

    Args:
        suite: A suite that the run must hold. With no path it picks the stored run, by default the experts'.

    Returns:
        The file's JSON as a dict, which docs/benchmarks.md describes.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path must be a file name or None, got {type(path).__name__}")
    if suite is not None:
        check_choice("suite", suite, SUITES)
    file = STORED.get(suite or "", STORED["experts"]) if path is None else Path(path)
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    expected = f"path must be a run saved by `python -m moelab.bench`, and {file}"
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{expected} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        results = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{expected} is not JSON: {error}") from error
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f'{expected} lacks "format": "{FORMAT}"')
    if results.get("version") != VERSION:
        raise ValueError(f"{expected} has version {results.get('version')!r}, where we read {VERSION}")
    for name in SUITES.keys() - EXPERT_SUITES:  # an older run lacks the newer suites
        results.setdefault(name, [])
    try:
        report(results)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{expected} is damaged: {error!r}") from error
    if suite is not None and not results[suite]:
        raise ValueError(f"{file} has no {suite} suite; `python -m moelab.bench --suite {suite}` measures it")
    return results


def save(results: Results, path: Path) -> None:
    with replacing(path) as draft:  # so that a run cut off at any moment leaves whole JSON
        draft.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")
