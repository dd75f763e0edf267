"""What the inner loops for plain and for quantised matrices have in common."""

import triton
import triton.language as tl

from moelab.checks import interpreting


def _wide_dot(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor | float = 0.0, input_precision: str | None = None
) -> tl.tensor:
    """The interpreter's product. On AVX2, numpy's fp32 sums vary with a row's place, so it sums in fp64."""
    return tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64).to(tl.float32) + acc


dot = _wide_dot if interpreting() else tl.dot


@triton.jit
def weight_rows(lane: tl.tensor, block: tl.tensor, N: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The matrix's row for each column `lane` of an accumulator, whether it exists, and their number."""
    rows = N * (SPEC.columns // SPEC.outputs)
    if SPEC.gates == "first":
        column = block * SPEC.outputs + lane % SPEC.outputs
        row, inside = lane // SPEC.outputs * N + column, column < N
    else:
        row = block * SPEC.columns + lane
        inside = row < rows
    return row, inside, rows


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, excess: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """Add left @ right to `acc`. `excess` starts at zero, and is used for fp32 only."""
    if PRECISION == "":
        acc = dot(left, right, acc)
    else:
        # Six bf16 products make an fp32 one. Tensor cores truncate as they add, so the steps are
        # summed outside them, with Kahan's compensation.
        term = dot(left, right, input_precision=PRECISION) - excess
        total = acc + term
        acc, excess = total, (total - acc) - term
    return acc, excess


@triton.jit
def await_products() -> None:
    """Hopper's products read their registers later, and Triton would let the next step overwrite them.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)
