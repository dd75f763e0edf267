"""Operations on a block of numbers in registers, which all the GEMM kernels share."""

import triton
import triton.language as tl

from moelab._compat import interpreting

INTERPRETED = tl.constexpr(interpreting())


def _interpreted_dot(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor | float = 0.0, input_precision: str | None = None
) -> tl.tensor:
    """On AVX2, numpy's fp32 sums vary with a row's position, so the interpreter sums in fp64."""
    return tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32) + acc


dot = _interpreted_dot if interpreting() else tl.dot


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, acc: tl.tensor, error: tl.tensor) -> tl.tuple:
    """acc + a @ b. `error` starts at zero, and is used for fp32 only."""
    if a.dtype != tl.float32:
        acc = dot(a, b, acc)
    else:
        # Six bf16 products make an fp32 one. Tensor cores truncate as they add, so the steps are
        # summed outside them, with Kahan's compensation.
        term = dot(a, b, input_precision="bf16x6") - error
        total = acc + term
        acc, error = total, (total - acc) - term
    return acc, error


@triton.jit
def wgmma_wait() -> None:
    """Hopper's products read their registers asynchronously, and Triton lets the next step overwrite them.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if not INTERPRETED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def weight_rows(columns: tl.tensor, pid_n: tl.tensor, N: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The matrix's row for each of an accumulator's `columns`, their mask, and the matrix's height."""
    height = N * (CONFIG.BLOCK_N // CONFIG.BLOCK_OUT)
    if CONFIG.gate == "first":
        n = pid_n * CONFIG.BLOCK_OUT + columns % CONFIG.BLOCK_OUT
        rows, mask = columns // CONFIG.BLOCK_OUT * N + n, n < N
    else:
        rows = pid_n * CONFIG.BLOCK_N + columns
        mask = rows < height
    return rows, mask, height


@triton.jit
def split_columns(block: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """A block's columns in equal parts, from left to right. PARTS is a power of two."""
    if PARTS == 1:
        parts = (block,)
    else:
        left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        parts = split_columns(left, PARTS // 2) + split_columns(right, PARTS // 2)
    return parts


@triton.jit
def store_rows(
    out: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    first_column: tl.tensor,
    N: tl.tensor,
    block: tl.tensor,
    stride: tl.tensor = None,  # of the rows, if it is not N
) -> None:
    columns = first_column + tl.arange(0, block.shape[1])[None, :]
    starts = rows.to(tl.int64)[:, None] * (N if stride is None else stride)
    tl.store(out + starts + columns, block, mask[:, None] & (columns < N))
