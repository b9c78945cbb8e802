"""All that the hook does."""

from __future__ import annotations

from . import imports, jax_ranks


def start(folder: str) -> None:
    imports.AfterImport("jax.distributed", jax_ranks.supply)
