"""`moelab.testing` on torch's grouped GEMM and on Liger's fused MoE, which fetch_peers.py fetches.

A kernel can kill its process's CUDA context, so the cases run in workers, and a new one takes up the rest.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import benchmarks.peers  # noqa: F401 (it puts Liger on the import path)
from moelab.bench.contenders import torch_eager
from moelab.testing import experts_cases

MARK = "result: "


def grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return torch_eager(x, gate_up, down, ids.contiguous(), weights)


def liger(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, ids, weights)


PEERS = {"grouped_mm": grouped_mm, "liger": liger}


def cases(args: argparse.Namespace, only: list[str] | None) -> list:
    settings = {"dtype": getattr(torch, args.dtype), "ids_dtype": torch.int32, "large": args.device != "cpu"}
    return [case for case in experts_cases(device=args.device, **settings) if not only or case.name in only]


def work(args: argparse.Namespace) -> None:
    torch.set_num_threads(2)
    for case in cases(args, args.cases):
        result = case.run(PEERS[args.worker])
        print(
            f"\n{MARK}{json.dumps([result.name, result.verdict, result.detail, result.smallest])}", flush=True
        )
        if result.verdict == "crash":
            os._exit(0)  # torch's own clean-up needs the GPU


def supervise(args: argparse.Namespace, peer: str, names: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    while left := [name for name in names if name not in found]:
        command = [sys.executable, "-m", "benchmarks.check_peers", "--worker", peer]
        command += ["--device", args.device, "--dtype", args.dtype]
        try:
            done = subprocess.run([*command, "--cases", *left], capture_output=True, timeout=args.timeout)
            out = done.stdout
        except subprocess.TimeoutExpired as late:
            done, out = None, late.stdout or b""
        for line in out.decode(errors="replace").splitlines():
            if line.startswith(MARK):
                name, *found[name] = json.loads(line.removeprefix(MARK))
        left = [name for name in left if name not in found]
        if done is None:
            found |= {name: ["not run", f"No answer in {args.timeout} s.", ""] for name in left}
        elif done.returncode and left:
            found[left[0]] = [
                "crash",
                f"Its process ended with {done.returncode}: {done.stderr[-300:]!r}",
                "",
            ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--workers", type=int, default=4, help="for each peer, to compile side by side")
    parser.add_argument("--timeout", type=int, default=90, help="for each worker, in seconds")
    parser.add_argument("--worker", choices=PEERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args)

    names = [case.name for case in cases(args, args.cases)]
    lanes = [(peer, names[start :: args.workers]) for peer in args.peers for start in range(args.workers)]
    found: dict[str, dict[str, list[str]]] = {peer: {} for peer in args.peers}
    with ThreadPoolExecutor(len(lanes)) as pool:
        for (peer, _), part in zip(lanes, pool.map(lambda lane: supervise(args, *lane), lanes), strict=True):
            found[peer] |= part
    where = "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"{where}, torch {torch.__version__}, {args.dtype}")
    for peer, results in found.items():
        print(f"\n{peer}")
        for name in names:
            verdict, detail, smallest = results[name]
            print(
                f"  {name:30} {verdict:8}{detail * (verdict != 'pass')}"
                + f" Input: {smallest}" * bool(smallest)
            )


if __name__ == "__main__":
    main()
