"""Where a recording's tokens wait: first on their device, then on the host, in pieces of bounded size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moelab.routing import chunks

PIECE_BYTES = 64 << 20
PIECE_PASSES = 256
_DTYPES = {"ids": torch.int16, "weights": torch.float32, "logits": torch.float32}


class Store:
    """Columns with a row for each token. A column that any pass lacks is dropped."""

    def __init__(self, num_experts: int) -> None:
        self._num_experts = num_experts
        self._staged: list[dict[str, Tensor]] = []  # a row for each position, padding included
        self._bytes = 0
        self._columns: dict[str, list[tuple[Tensor, Tensor]]] = {}  # each piece's text ids and values

    def add(self, by_token: dict[str, Tensor], by_layer: dict[str, Sequence[Tensor]]) -> None:
        """Copy a pass. `by_token` has `text_ids`, `keep` and others [N]; `by_layer` has [N,...] a layer."""
        count, device = len(by_token["keep"]), by_layer["ids"][0].device
        size = sum(layers[0].nbytes * len(layers) for layers in by_layer.values())
        cap = max(1, count * PIECE_BYTES // max(size, 1))
        parts = {name: chunks(cap, *layers) for name, layers in by_layer.items()}
        for index, values in enumerate(chunks(cap, *by_token.values())):
            staged = dict(zip(by_token, values, strict=True))
            for name, part in parts.items():
                staged[name] = torch.stack([layer.to(device) for layer in part[index]], dim=1)
            self._staged.append(staged)
            self._bytes += sum(tensor.nbytes for tensor in staged.values())
            if self._bytes > PIECE_BYTES // 2 or len(self._staged) >= PIECE_PASSES:
                self._flush()

    def join(self) -> dict[str, Tensor]:
        """Each column on the host, text after text. One is copied at a time, and replaces its pieces."""
        self._flush()
        for name, pieces in self._columns.items():
            if len(pieces) > 1:
                texts, order = torch.cat([texts for texts, _ in pieces]).sort(stable=True)
                places = order.argsort().split([len(values) for _, values in pieces])
                joined = pieces[0][1].new_empty((len(texts), *pieces[0][1].shape[1:]))
                for (_, values), place in zip(pieces, places, strict=True):
                    joined[place] = values
                self._columns[name] = [(texts, joined)]
        return {name: pieces[0][1] for name, pieces in self._columns.items()}

    def _flush(self) -> None:
        """The only wait for the device."""
        if not self._staged:
            return
        rows = self._gather("keep").cpu().nonzero()[:, 0]
        texts, order = self._gather("text_ids")[rows].sort(stable=True)
        rows, columns = rows[order], {}
        for name in set(self._columns or self._staged[0]).intersection(*self._staged) - {"keep"}:
            values = self._gather(name)
            values = values.index_select(0, rows.to(values.device)).to(_DTYPES.get(name, values.dtype))
            if name == "ids":
                values.masked_fill_(values == self._num_experts, -1)
            columns[name] = [*self._columns.get(name, ()), (texts, _to_host(values))]
        self._columns, self._staged, self._bytes = columns, [], 0

    def _gather(self, name: str) -> Tensor:
        first, *others = (staged[name] for staged in self._staged)
        return torch.cat([first, *(other.to(first.device) for other in others)]) if others else first


def _to_host(values: Tensor) -> Tensor:
    """Fresh memory is slow to touch. `.cpu()` does that on one thread, and a copy from pinned memory on all."""
    if not values.is_cuda:
        return values.cpu()
    return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values).clone()
