"""Sizes as people write them."""

import operator

from aliquot import _core


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "512M" or "1.5 GiB". Units are powers of 1024."""
    if isinstance(size, str):
        text = "".join(str(int(letter)) if letter.isdecimal() else letter for letter in size)
        parsed = _core.parse_size(text.strip().lower().encode(errors="replace"))
        if parsed is None:
            raise ValueError(f"{size!r} is not a size such as 512M or 1.5GiB")
        return parsed
    if not 0 <= operator.index(size) < 2**63:
        raise ValueError(f"the size {size} is out of range")
    return size
