"""Byte counts, durations and array types as people write them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

from shardplan.errors import ShardplanError

_PREFIXES = "kmgt"
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


def parse_bytes(size: float | str, what: str, *, allow_zero: bool = False) -> int:
    """Read a number of bytes, or text such as ``"80GiB"`` or ``"1.5 GB"``."""
    amount = math.nan
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        amount = float(number) * (1024 if binary else 1000) ** power
    if not math.isfinite(amount) or amount < (0 if allow_zero else 1):
        raise ShardplanError(
            f"{what}: {size!r} is not a size. Give a positive number of bytes, "
            'or text such as "80GiB" or "512MB".'
        )
    return int(amount)


def format_bytes(amount: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(amount) >= 1024**power:
            return f"{amount / 1024**power:.1f} {unit}"
    return f"{amount:.0f} B"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((1.0, "s"), (1e-3, "ms"), (1e-6, "us")):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e9:.1f} ns" if seconds else "0 s"


def type_name(dtype: Any, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def divisors(size: int) -> list[int]:
    """In order, from 1 to ``size``."""
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)})
