"""Reading /sys and /proc, where any file can be missing or refuse to be read."""

from __future__ import annotations

import os


def read(path: str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return None


def read_int(path: str) -> int | None:
    try:
        return int(read(path) or "")
    except ValueError:
        return None


def entries(path: str) -> list[str]:
    """In natural order: mlx5_2 before mlx5_10."""
    try:
        return sorted(os.listdir(path), key=lambda name: (name.rstrip("0123456789"), len(name), name))
    except OSError:
        return []
