"""The command line, `moelab` or `python -m moelab`. Each command is a few lines over a function."""

import argparse
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import moelab
from moelab.checks import check_int
from moelab.extras import EXTRAS, advice, needs_extra
from moelab.text_files import cut_text, read_texts
from moelab.traces.format import check_target, replacing

PACKAGE = Path(__file__).parent
MANUAL = ("notebooks/*.ipynb", "docs/**/*.*")
ENGINES = {".json": "sglang", ".yaml": "tensorrt-llm", ".yml": "tensorrt-llm", ".npz": "vllm"}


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


def notebooks(options: argparse.Namespace) -> None:
    """Copy the notebooks and the manual into a folder. No file is ever overwritten."""
    folder = Path(os.path.expanduser(options.folder))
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


def record(options: argparse.Namespace) -> None:
    """Run a transformers model over text files, and save the routing. A file's stem labels its texts."""
    check_output(options.output, options.files)
    if options.output.exists() and options.output.suffix != ".safetensors":
        raise ValueError(f"{options.output} exists, and only a .safetensors file is replaced")
    check_int("--max-length", options.max_length)
    check_int("--batch-size", options.batch_size)
    stems = [path.stem for path in options.files]
    labels = stems if len(set(stems)) == len(stems) else map(str, options.files)
    files = dict(zip(labels, (read_texts(path, lines=options.lines) for path in options.files), strict=True))
    is_local = options.model.startswith((".", "/")) or Path(options.model).exists()
    if is_local and not Path(options.model, "config.json").is_file():
        raise FileNotFoundError(f"{options.model} is not a model's folder: it has no config.json")
    with needs_extra("transformers"):
        import transformers
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    texts = {
        label: [piece for text in found for piece in cut_text(text, tokenizer, options.max_length)]
        for label, found in files.items()
    }
    spread = torch.cuda.is_available() and importlib.util.find_spec("accelerate") is not None
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, device_map="auto" if spread else None, trust_remote_code=False
    )
    model = model.cuda() if torch.cuda.is_available() and not spread else model
    trace = moelab.record_texts(
        model, tokenizer, texts, batch_size=options.batch_size, logits=options.logits, layers=options.layers
    )
    trace.save(options.output)
    print(f"Saved {trace!r} to {options.output}")


def report(options: argparse.Namespace) -> None:
    """Save the explorer of a trace, or of two traces of the same tokens, as one HTML file."""
    paths = [path for path in (options.trace, options.other) if path is not None]
    check_output(options.output, paths)
    trace, *other = (load(path, options) for path in paths)
    moelab.save_report(trace, options.output, other=next(iter(other), None), step_tokens=options.step_tokens)
    print(f"Saved the report of {trace!r} to {options.output}")


def plan(options: argparse.Namespace) -> None:
    """Plan which rank holds which experts, and save the file that an engine loads."""
    if (engine := ENGINES.get(options.output.suffix)) is None:
        raise ValueError(f"{options.output} must end in .json (SGLang), .yaml (TensorRT-LLM) or .npz (vLLM)")
    check_output(options.output, options.trace)
    trace = load(options.trace, options)
    settings = {name: getattr(options, name) for name in ("ranks", "slots", "nodes", "groups", "step_tokens")}
    placement = moelab.plan_placement(trace, **settings)
    plain = moelab.Placement.contiguous(trace, ranks=options.ranks, slots=options.slots)
    after, before = (each.score(trace, step_tokens=options.step_tokens) for each in (placement, plain))
    placement.save(options.output, engine, num_layers=options.num_layers)
    print(f"Saved {placement!r} for {engine} to {options.output}")
    print(f"Busiest rank / mean, on the trace that it was fitted to: {after:.3f} (contiguous: {before:.3f})")


def load(paths: Path | list[Path], options: argparse.Namespace) -> moelab.RoutingTrace:
    hints = {name: getattr(options, name) for name in ("num_experts", "top_k", "num_layers", "layers")}
    return moelab.load_trace(paths, **hints)


def check_output(output: Path, inputs: list[Path]) -> None:
    """Fail now, not after the long work."""
    target = check_target(output)
    if target in (path.resolve() for path in inputs):
        raise ValueError(f"cannot save {output}: it is one of the inputs")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise OSError(f"cannot save {output}: {error.strerror}") from None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moelab", epilog="To time kernels: python -m moelab.bench")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(function: Callable[[argparse.Namespace], None]) -> Callable[..., object]:
        command = commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        command.set_defaults(run=function)
        return command.add_argument

    def add_hints(add: Callable[..., object]) -> None:
        for name in ("--num-experts", "--top-k", "--num-layers", "--layers"):
            add(name, type=int, nargs="+" if name == "--layers" else None, help="as in load_trace")

    add = add_command(notebooks)
    add("folder", nargs="?", default="moelab-notebooks", metavar="DIR", help="default: %(default)s")

    add = add_command(record)
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add("files", metavar="FILE", type=Path, nargs="+", help='one UTF-8 text, or .jsonl with a field "text"')
    add("-o", "--output", metavar="TRACE", type=Path, required=True, help="such as trace.safetensors")
    add("--lines", action="store_true", help="each line of a plain file is a text")
    add("--max-length", type=int, default=512, help="cut texts into pieces of this many tokens (%(default)s)")
    add("--batch-size", type=int, default=8, help="pieces in a forward pass (%(default)s)")
    add("--logits", action="store_true", help="keep the routers' logits")
    add("--layers", type=int, nargs="+", help="record only these, by the model's numbers")

    add = add_command(report)
    add("trace", metavar="TRACE", type=Path, help="a file or a folder that load_trace opens")
    add("other", metavar="OTHER", type=Path, nargs="?", help="a second one, to mark where they differ")
    add("-o", "--output", metavar="HTML", type=Path, required=True, help="such as routing.html")
    add("--step-tokens", type=int, help="as in explore")
    add_hints(add)

    add = add_command(plan)
    add("trace", metavar="TRACE", type=Path, nargs="+", help="files or a folder that load_trace opens")
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        required=True,
        help=".json for SGLang, .yaml for TensorRT-LLM or .npz for vLLM",
    )
    add("--ranks", metavar="R", type=int, required=True, help="the ranks that share the experts")
    for name in ("--slots", "--nodes", "--groups", "--step-tokens"):
        add(name, type=int, help="as in plan_placement")
    add_hints(add)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 1 after an error, 2 after a wrong command line and 130 after Ctrl-C."""
    options = make_parser().parse_args(argv)

    def line(message: object) -> str:
        return f"moelab {options.command}: {' '.join(str(message).split())}"

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                line(f"warning: {message}"), file=sys.stderr
            )
            options.run(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # transformers and torch raise many kinds
        if sys.flags.dev_mode:  # python -X dev shows the traceback
            raise
        plain = isinstance(error, OSError | ValueError | TypeError | ImportError)
        sys.exit(line(error if plain else f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
