"""Sizes as people write them."""

import operator
import re

_PREFIXES = "kmgt"
_LARGEST = 2**63 - 1


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "512M" or "1.5 GiB". Units are powers of 1024."""
    if isinstance(size, str):
        match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", size.strip().lower())
        if match is None:
            raise ValueError(f"{size!r} is not a size such as 512M or 1.5GiB")
        power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
        size = int(float(match[1]) * 1024**power)
    if not 0 <= operator.index(size) <= _LARGEST:
        raise ValueError(f"the size {size} is out of range")
    return size


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size} B"
    for prefix in _PREFIXES:  # noqa: B007
        size /= 1024
        if size < 1024:
            break
    return f"{size:.1f} {prefix.upper()}iB"
