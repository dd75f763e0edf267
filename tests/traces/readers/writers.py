"""Files as the engines write them. docs/engines.md names the versions."""

import base64
import io
import json
import zipfile

import numpy as np
import torch

E = 12


def routes(tokens=9, layers=3, top_k=2, experts=E, seed=0):
    return np.random.default_rng(seed).random((tokens, layers, experts)).argsort(axis=2)[..., :top_k]


def with_dense(ids, fill=0):
    """Layers 0 and 2 are dense, so three MoE layers are 1, 3 and 4."""
    return np.insert(ids, [0, 1], fill, axis=1)


def count(ids, experts=E):
    return np.stack([np.bincount(layer.ravel(), minlength=experts) for layer in ids.swapaxes(0, 1)])


def b64(data):
    return base64.b64encode(data).decode()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def vllm(*choices, dtype=np.uint8, **fields):
    encoded = [None if ids is None else b64(npy(ids.astype(dtype))) for ids in choices]
    choices = [{"index": index, "text": "é", "routed_experts": text} for index, text in enumerate(encoded)]
    return {"id": "cmpl-1", "object": "text_completion", "choices": choices, **fields}


def sglang(ids, dtype=np.int32, **fields):
    info = {"id": "r1", "prompt_tokens": len(ids) - 1, "completion_tokens": 2}
    return {"text": "", "meta_info": info | {"routed_experts": b64(ids.astype(dtype).tobytes())} | fields}


def megatron(ids, *, rank=0, step=0, layers=(1, 3, 4), **fields):
    head = {"step": step, "stage": "pre_dispatch", "block": "decoder", "rank": rank}
    head |= {"num_tokens": len(ids), "topk": ids.shape[2]}
    return [head | {"layer": n, "top_indices": ids[:, i].tolist()} | fields for i, n in enumerate(layers)]


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_from_gpu(dump, path):
    """`torch.save`, with every storage said to be on cuda:0."""
    buffer = io.BytesIO()
    torch.save(dump, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in data
                data = data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            target.writestr(name, data)
    return path
