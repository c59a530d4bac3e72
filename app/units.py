"""Sizes in bytes."""

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40


def show_size(size: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} bytes"
