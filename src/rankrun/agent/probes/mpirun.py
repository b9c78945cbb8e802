"""The mpirun that goes with the ranks' Python, for a job with --mpi."""

from __future__ import annotations

import os
import re

from rankrun.agent import commands
from rankrun.wire.facts import Mpirun
from rankrun.wire.messages import Program


def probe(program: Program) -> Mpirun:
    import subprocess

    # An MPI that pip or conda installed is the one that the mpi4py beside it loads.
    python = commands.find(program.argv[0], program.cwd, program.env) if commands.is_python(program.argv[0]) else None
    search = {"PATH": os.pathsep.join(filter(None, (python and os.path.dirname(python), program.env.get("PATH"))))}
    path = commands.find("mpirun", program.cwd, search) or commands.find("mpiexec", program.cwd, search)
    if path is None:
        return Mpirun()
    said = subprocess.run([path, "--version"], env=program.env, capture_output=True, text=True, errors="replace").stdout
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", said):
        return Mpirun(path, "openmpi", int(match[1]))
    return Mpirun(path, "hydra" if "HYDRA" in said else "")
