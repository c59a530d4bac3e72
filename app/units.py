"""Sizes in bytes, and how sizes and counts are shown."""

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40


def show_size(size: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} bytes"


def show_count(number: int, noun: str) -> str:
    """Such as `1 file` or `1,200 files`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
