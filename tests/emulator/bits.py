"""Registers hold raw bits as uint64. These functions read and write them as PTX types."""

import numpy as np

DTYPES = {
    f"{kind}{bits}": np.dtype(f"{letter}{bits // 8}")
    for kind, letter in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}


def read(raw, kind):
    if kind == "pred":
        return raw != 0
    if kind == "bf16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    return raw.astype(f"u{DTYPES[kind].itemsize}").view(DTYPES[kind])


def write(values, kind):
    if kind == "pred":
        return values.astype(np.uint64)
    if kind == "bf16":
        return _round_to_bf16(values.astype(np.float64))
    return values.astype(DTYPES[kind]).view(f"u{DTYPES[kind].itemsize}").astype(np.uint64)


def _round_to_bf16(values):
    unit = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
    rounded = (np.rint(values / unit) * unit).astype(np.float32)
    return np.where(np.isnan(values), 0x7FFF, rounded.view(np.uint32) >> 16).astype(np.uint64)


def fma(a, b, c):
    """a * b + c in float64, rounded to odd, so that narrowing it is as good as one rounding."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    even_and_inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(even_and_inexact, np.nextafter(total, error * np.inf), total)
