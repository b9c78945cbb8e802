"""Services that start one container on each node, and tell it its place through files or variables."""

from __future__ import annotations

from typing import NamedTuple

from rankrun.spec import VerdictFile


class Platform(NamedTuple):
    name: str
    # Options as they would be typed, each with where it was read. Only a flag or a PET_* variable beats these.
    options: dict[str, tuple[str, str]] = {}
    defaults: dict[str, str] = {}  # and these give way to anything
    verdict_file: VerdictFile | None = None
    program: list[str] | None = None  # in place of the one given
    env: dict[str, str] = {}  # for the ranks
    node_name: str = ""
    token: str | None = None
    is_mpi_job: bool = False  # its hosts may still be starting, and MPI is expected
