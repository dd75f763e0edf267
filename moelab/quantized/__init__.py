"""Packed matrices: the formats' codecs, `Quantized` and `quantize`."""

from moelab.quantized.matrices import Quantized
from moelab.quantized.rounding import quantize

__all__ = ["Quantized", "quantize"]
