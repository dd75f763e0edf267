"""The transformers quantiser behind `from_pretrained`. Importing this file imports transformers.

While transformers loads, an empty tensor stands in for each packed projection, since its initialisers and
device hooks expect parameters. The packed ones take their places at the end, and the quantiser leaves.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moelab._compat import forget_conversions, loading_dtypes
from moelab.hf import layouts
from moelab.hf.experts import NAME, accelerate
from moelab.hf.quantizing import find_sites, install
from moelab.hf.saving import FP4_ACTIVATIONS
from moelab.quantized import Quantized, quantize
from moelab.quantized.fields import check_width

UNKNOWN = "moelab knows no such packed layout in this family"


@register_quantization_config(NAME)
class _Config(QuantizationConfigMixin):
    def __init__(self, quant_method: str, format: str | None) -> None:
        self.quant_method, self.format = quant_method, format


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, quantization_config: _Config, **options: Any) -> None:
        self.format = quantization_config.format
        super().__init__(quantization_config, pre_quantized=self.format is None)
        self.sizes: dict[str, float] = {}  # the bytes of a weight, in each projection that will be packed
        self.packed: dict[str, Quantized] = {}
        self.readers: dict[str, _Read] = {}  # by the model's name for a tensor

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **options: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(f"a packed model cannot be offloaded, and device_map uses {sorted(places)}")

    def preprocess_model(self, model: Any, dtype: torch.dtype, checkpoint_files: list[str], **_: Any) -> None:
        self.model, self.files = accelerate(model), checkpoint_files
        self.shapes = {name: t.shape for name, t in model.state_dict().items()}
        self.dtypes = loading_dtypes(model, dtype)
        self.experts = {}  # for each projection: its module, and its [E,N,D] on the meta device
        for site in find_sites(model):
            for name, matrix in zip(site.attributes, site.weights[:2], strict=True):
                self.experts[site.name + name] = site.module, matrix
                if self.format:
                    check_width(self.format, matrix.shape[-1], site.name + name)
                    self.sizes[site.name + name] = quantize(matrix[0], self.format).nbytes / matrix[0].numel()

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self.sizes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> "_Pack":
        return _Pack(self)

    def update_weight_conversions(self, conversions: list[Any], model: Any = None) -> list[Any]:
        """Make each converter collect its matrices' scales too, and add some for the other matrices."""
        if self.format:
            return conversions
        renamings = [c for c in conversions if not isinstance(c, WeightConverter)]
        converters = [c for c in conversions if isinstance(c, WeightConverter)]
        if not any(module.is_transposed for module, _ in self.experts.values()):
            for target, names in layouts.LINEARS.items():
                sources = [rf"\.experts.*.{name}\.weight" for name in names]
                steps = [MergeModulelist(0), Concatenate(1)][: len(names)]
                converters.append(WeightConverter(sources, f".experts.{target}", steps))
        converters = [
            _Read(self, c.source_patterns, c).converter(c.target_patterns[0])
            if len(c.target_patterns) == 1 and all(re.search(r"\.weight\$?$", s) for s in c.source_patterns)
            else c
            for c in converters
        ]
        for end in {".experts." + name.rpartition(".")[2] for name in self.experts} | {".weight"}:
            converters.append(_Read(self, [re.escape(end)]).converter(end))
        self._rehearse(renamings, converters)
        return renamings + converters

    def _rehearse(self, renamings: list[Any], converters: list[Any]) -> None:
        """Read the files' headers as their tensors will be read, to refuse early and to learn the sizes."""
        readers = {s: c.operations[0] for c in converters for s in c.source_patterns}
        found: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for file in self.files:
            for key, t in load_state_dict(file, map_location="meta").items():
                name, source = rename_source_key(
                    key, renamings, converters, self.model.base_model_prefix, self.shapes
                )
                if name in self.shapes and isinstance(readers.get(source), _Read):
                    if t.numel():  # an empty one is there for plain transformers to refuse
                        found[name][source].append(t)
                        self.readers[name] = readers[source]
                elif name in self.shapes and t.itemsize == 1 < self.dtypes[name].itemsize:
                    raise ValueError(f"cannot load {key}: {UNKNOWN}")
                elif name in self.experts:
                    found[name] = {}
        if missing := [name for name in self.experts if name not in found]:
            raise ValueError(f"cannot load {missing[0]}: it is missing, or in a layout unknown to moelab")
        for name, tensors in found.items():
            try:
                packed = self.readers[name].read(name, tensors, meta=True) if tensors else None
            except (ValueError, TypeError) as error:
                raise ValueError(f"cannot load {name}: {error}") from None
            if isinstance(packed, Quantized):
                self.sizes[name] = packed.nbytes / packed.shape.numel()
                stand_in = torch.empty(self.shapes[name], dtype=packed.values.dtype, device="meta")
                # transformers 5.17 casts what it reads to this dtype.
                setattr(self.experts[name][0], name.rpartition(".")[2], nn.Parameter(stand_in, False))

    def hold(self, name: str, packed: Quantized) -> Tensor:
        if packed.shape != (shape := self.experts[name][1].shape):
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(packed.shape)}")
        self.packed[name] = packed
        return torch.empty(0, dtype=self.dtypes[name], device=packed.device)

    def postprocess_model(self, model: Any, **options: Any) -> None:
        for name, t in model.state_dict(keep_vars=True).items():
            if name in self.sizes and name not in self.packed:
                raise ValueError(f"cannot load {name}: it is not in the checkpoint")
            # With a quantiser, transformers 5.17 checks no shapes, and does not cast renamed tensors.
            if name not in self.sizes and t.shape != self.shapes[name]:
                raise ValueError(f"{name} must have shape {list(self.shapes[name])}, got {list(t.shape)}")
            t.data = t.data.to(self.dtypes[name])
        for name in list(self.packed):
            packed = self.packed.pop(name)  # so that only the model holds it
            packed.fp4_activations = getattr(model.config, FP4_ACTIVATIONS, False)
            install(self.experts[name][0], name.rpartition(".")[2], packed)
        vars(model.config).pop(FP4_ACTIVATIONS, None)
        self.remove_quantization_config(model)
        forget_conversions(model)
        del self.model, self.experts  # a cycle through `readers` would keep them in memory


class _Pack(ConversionOps):
    """Packs a projection as soon as transformers has put it together."""

    def __init__(self, quantizer: _Quantizer) -> None:
        self.hf_quantizer = quantizer  # by this attribute, transformers knows not to cast our inputs

    def __deepcopy__(self, memo: Any) -> "_Pack":  # transformers copies a converter for each tensor
        return self

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        quantizer, format, done = self.hf_quantizer, str(self.hf_quantizer.format), {}
        for name, t in tensors.items():
            t = t[0] if isinstance(t, list) else t
            matrices = t.mT if quantizer.experts[name][0].is_transposed else t
            # The result comes first. Allocated among the scratch tensors, it would fragment the CPU's heap.
            packed = quantize(matrices.to("meta"), format).to_empty(device=t.device)
            for e, matrix in enumerate(matrices):
                for whole, part in zip(packed.tensors, quantize(matrix, format).tensors, strict=True):
                    if whole is not None and part is not None:
                        whole[e] = part
            done[name] = quantizer.hold(name, packed)
        return done


class _Read(_Pack):
    """Keeps packed experts as they are. Other matrices are dequantised, and go to the family's converter."""

    def __init__(self, quantizer: _Quantizer, sources: list[str], original: Any = None) -> None:
        super().__init__(quantizer)
        self.original, self.patterns = original, {}
        for source in sources:
            stem = source.removesuffix("$")
            self.patterns[source] = {end: f"{stem}{end}$" for end in layouts.ENDINGS}
            for end in (layouts.INPUT_SCALE, layouts.INPUT_DIVISOR) if stem.endswith("weight") else ():
                self.patterns[source][end] = f"{stem.removesuffix('weight')}{end}$"

    def converter(self, target: str) -> Any:
        made = WeightConverter([p for own in self.patterns.values() for p in own.values()], target, [self])
        for attribute in ("scope_prefix", "base_model_prefix", "force_cpu") if self.original else ():
            setattr(made, attribute, getattr(self.original, attribute))
        return made

    def read(self, name: str, tensors: dict[str, list[Tensor]], meta: bool = False) -> Any:
        """Packed experts, or else each source's list of matrices. With `meta`, the first expert's only."""
        stored = [
            {end: tensors[p] for end, p in own.items() if p in tensors} for own in self.patterns.values()
        ]
        inputs = [t for own in stored for t in own.pop(layouts.INPUT_SCALE, [])]
        inputs += [1 / t.float() for own in stored for t in own.pop(layouts.INPUT_DIVISOR, []) if not meta]
        module, whole = self.hf_quantizer.experts.get(name, (None, None))
        input_scale = max(t.max() for t in inputs) if inputs and module and not meta else None
        apart = module and self.original and layouts.linear_names(self.original)
        counts = {len(found) for own in stored for found in own.values() or [[]]}
        if len(counts) > 1 or (apart and counts != {len(whole)}):
            raise ValueError(f"some of its tensors are missing: there are {sorted(counts)} of each kind")
        count = 1 if meta else min(counts)
        matrices = [
            [layouts.read_matrix({end: own[end][e] for end in own}, input_scale) for e in range(count)]
            for own in stored
        ]
        if module is None or not any(isinstance(own[0], Quantized) for own in matrices):
            return dict(zip(self.patterns, matrices, strict=True))
        if apart:
            return Quantized.stack(list(zip(*matrices, strict=True)))
        if self.original or (module.is_transposed and "_blocks" not in stored[0]):
            raise ValueError(UNKNOWN)
        return matrices[0][0]

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        name = context["full_layer_name"]
        found = self.hf_quantizer.readers.get(name, self).read(name, tensors)
        if isinstance(found, Quantized):
            return {name: self.hf_quantizer.hold(name, found)}
        dtype = self.hf_quantizer.dtypes[name]
        for source, own in found.items():
            found[source] = [m.dequantize(dtype) if isinstance(m, Quantized) else m.to(dtype) for m in own]
        for step in self.original.operations if self.original else ():
            found = step.convert(found, **context | {"source_patterns": list(self.patterns)})
        return {name: found.popitem()[1]}
