"""Which score finds the experts that matter? Remakes `moelab.example_importance()` on the real Granite.

python -m benchmarks.importance    # downloads 2.5 GB, and needs 8 GB of memory
"""

import inspect
import sys
import textwrap
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

import moelab
from moelab.hf.example import load, read_texts
from moelab.traces.examples import FOLDER

LENGTH, ABLATED, PRUNED = 256, 64, 8
SCORES = ("load", "reap", "fisher")


def main() -> None:
    model, tokenizer = load(torch.float32)

    def rows(text: str, count: int) -> Tensor:
        return tokenizer(text, return_tensors="pt").input_ids[0, : count * LENGTH].view(count, LENGTH)

    # Each source gives its first 1024 tokens to calibration, and the next ones to the held-out text.
    prose, code = read_texts(["long_prose", "long_code"])
    sources = {
        "prose": [prose, topics["execmodel"] + topics["import"]],
        "code": [code, inspect.getsource(textwrap)],
    }
    sources = {name: [rows(text, 7) for text in texts] for name, texts in sources.items()}
    calibration = [each[at : at + 2] for texts in sources.values() for each in texts for at in (0, 2)]
    held_out = {name: [each[4:] for each in texts] for name, texts in sources.items()}
    scores = moelab.importance(model, calibration)
    found = {name: getattr(scores, name) for name in (*SCORES, "max_output")}
    print(scores, flush=True)

    for name, batches in held_out.items():
        bans = [moelab.intervene(model, ban=scores.lowest(PRUNED, by)) for by in SCORES]
        runs = [moelab.compare(model, ban, batches).kl_by_token for ban in tqdm(bans, name)]
        found[f"pruned_{name}"] = torch.stack(runs).view(len(SCORES), -1, LENGTH - 1).mean(2)
        print(name, found[f"pruned_{name}"].mean(1), flush=True)

    best = [
        divmod(cell, scores.load.shape[1]) for cell in scores.max_output.flatten().topk(2).indices.tolist()
    ]
    results = [
        moelab.compare(model, moelab.intervene(model, scale={e: 0}), held_out["prose"][0]) for e in best
    ]
    found |= {"super_experts": torch.tensor(best), "perplexity": torch.tensor(results[0].perplexity_a)}
    found["super_perplexities"] = torch.tensor([result.perplexity_b for result in results])

    cells = torch.randperm(scores.load.numel(), generator=torch.Generator().manual_seed(0))[:ABLATED]
    experts = [divmod(cell, scores.load.shape[1]) for cell in cells.tolist()]
    sample = torch.stack([each[0, :64] for batches in held_out.values() for each in batches])
    runs = [moelab.compare(model, moelab.intervene(model, scale={e: 0}), sample).kl for e in tqdm(experts)]
    found |= {"ablated": torch.tensor(experts), "ablated_kl": torch.tensor(runs)}
    about = {"versions": f"Python {sys.version.split()[0]}, torch {torch.__version__}"}
    save_file(
        {name: t.contiguous() for name, t in found.items()}, FOLDER / "example_importance.safetensors", about
    )


if __name__ == "__main__":
    main()
