"""Parses and formats link rates and sizes."""

import re

_DECIMAL = {"k": 10**3, "m": 10**6, "g": 10**9}
_BINARY = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def parse_rate(text: str) -> int:
    """Parses a rate such as "100mbit" or "2.5gbit" into bits per second."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg])(?:bit|bit/s)", text.strip().lower())
    rate = round(float(match[1]) * _DECIMAL[match[2]]) if match else 0
    if rate < _DECIMAL["k"]:
        raise ValueError(f"a rate looks like 100mbit or 2.5gbit, not {text!r}")
    return rate


def describe_rate(rate: float) -> str:
    """Formats bits per second, as in "100 Mbit/s"."""
    rate = float(f"{rate:.3g}")
    return f"{rate / 1e9:g} Gbit/s" if rate >= _DECIMAL["g"] else f"{rate / 1e6:g} Mbit/s"


def parse_size(text: str) -> int:
    """Parses a tensor size such as "4096" or "32MiB" into bytes. The minimum is one float32."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(?:ib)?|b)?", text.lower())
    size = round(float(match[1]) * _BINARY[match[2] or ""]) if match else 0
    if size < 4:
        raise ValueError(f"a size looks like 4096, 64KiB or 32MiB, not {text!r}")
    return size


def describe_size(size: int) -> str:
    """Formats a tensor's size in binary units, as in "32 MiB"."""
    unit, name = (1 << 20, "MiB") if size >= 1 << 20 else (1 << 10, "KiB")
    return f"{size / unit:.4g} {name}" if size >= unit else f"{size} bytes"


def describe_traffic(count: float) -> str:
    """Formats a count of transferred bytes in decimal units, as in "1.5 MB"."""
    power = min(max(len(str(int(count))) - 1, 0) // 3, 4)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def describe_duration(seconds: float) -> str:
    """Formats a time in the unit that suits it, as in "1.5 s" or "37 min"."""
    if seconds < 120:
        return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
