# mypy: ignore-errors
"""Reading and writing parameters and gradients by their addresses. STORAGE is a code of `interface.STORAGE`."""

import triton
import triton.language as tl

from torchlopt import _rounding

FLOAT32, BFLOAT16, FLOAT16, INT8 = map(tl.constexpr, range(4))
_INDEX_STRIDE, _COUNT_STRIDE = tl.constexpr(_rounding.INDEX_STRIDE), tl.constexpr(_rounding.COUNT_STRIDE)


@triton.jit
def pointer(address, STORAGE: tl.constexpr, ALIGNED: tl.constexpr):
    """Without the promise of 16-byte alignment, every load through an address from a table is one element wide."""
    if STORAGE == FLOAT32:
        typed = address.to(tl.pointer_type(tl.float32))
    elif STORAGE == BFLOAT16:
        # Converted by hand, so that Triton's interpreter and a GPU run the same arithmetic.
        typed = address.to(tl.pointer_type(tl.int16))
    elif STORAGE == FLOAT16:
        typed = address.to(tl.pointer_type(tl.float16))
    else:
        typed = address.to(tl.pointer_type(tl.int8))
    if ALIGNED:
        typed = tl.multiple_of(typed, 8 if STORAGE == INT8 else 16)
    return typed


@triton.jit
def read(at, mask, STORAGE: tl.constexpr):
    """The values behind a `pointer`, as float32. Masked ones are 0."""
    values = tl.load(at, mask, other=0)
    if STORAGE == BFLOAT16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def draws(index, count):
    """A number below 65536 for the elements `index` at step `count`."""
    return ((index & 0xFFFF) * _INDEX_STRIDE + (count * _COUNT_STRIDE & 0xFFFF).to(tl.int32)) & 0xFFFF


@triton.jit
def write_rounded(at, values, mask, index, count, STORAGE: tl.constexpr):
    """Store the elements `index` of a parameter at step `count`, rounded as `_rounding.py` describes."""
    if STORAGE == FLOAT32:
        tl.store(at, values, mask)
    else:
        drawn, bits = draws(index, count), values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        is_finite, sign = size < 0x7F800000, bits ^ size
        if STORAGE == BFLOAT16:
            size = tl.where(
                is_finite, tl.minimum(size, 0x7F7F0000) + drawn, tl.where(size > 0x7F800000, 0x7FC00000, size)
            )
            tl.store(at, ((size | sign) >> 16).to(tl.int16), mask)
        else:
            bounded = tl.minimum(size, 0x477FE000).to(tl.float32, bitcast=True)
            lift = tl.where(bounded < 6.103515625e-05, 6.103515625e-05, 0.0)
            size = ((bounded + lift).to(tl.int32, bitcast=True) + (drawn >> 3)) & -0x2000
            size = (size.to(tl.float32, bitcast=True) - lift).to(tl.int32, bitcast=True)
            tl.store(at, tl.where(is_finite, (size | sign).to(tl.float32, bitcast=True), values).to(tl.float16), mask)
