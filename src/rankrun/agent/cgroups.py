"""Finding this process's cgroups, v1 or v2."""

from __future__ import annotations

import os

from rankrun.agent.probes import files


def folders(controller: str, root: str = "") -> list[str]:
    """Its own cgroup's folder, then each ancestor's as far as they are mounted. A limit in any of them applies."""
    paths = {}
    for line in (files.read(f"{root}/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    version_1 = controller in paths
    own = paths.get(controller if version_1 else "")
    for line in reversed((files.read(f"{root}/proc/self/mountinfo") or "").splitlines()) if own else ():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if system[0] == "cgroup" and controller in system[-1].split(",") if version_1 else system[0] == "cgroup2":
            # In a container, the mount may start at the container's own cgroup.
            steps = os.path.relpath(own or "/", mount[3]).split("/")
            steps = [] if steps[0] in (".", "..") else steps
            return [os.path.join(root + mount[4], *steps[:depth]) for depth in range(len(steps), -1, -1)]
    return []
