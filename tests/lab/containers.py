"""Real Docker, podman and Apptainer on lab hosts. No image can be pulled, so ours borrows the machine's software."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, wait_until

from lab.host import PATH

IMAGE = "localhost/lab"
APPTAINER = ROOT / ".venv-apptainer/bin"
_BORROWED = dict.fromkeys(
    ["/usr", "/etc/alternatives", "/etc/openmpi", "/etc/ld.so.cache", sys.base_prefix, sys.prefix]
)
MOUNTS = [word for path in _BORROWED if Path(path).exists() for word in ("--mount", f"{path}:ro")]
ENV = {"PATH": f"{sys.prefix}/bin:{PATH}", "OMP_NUM_THREADS": "7", "FROM_IMAGE": "yes"}


def make_root(folder):
    for name in ("etc", "tmp", "dev", "proc", "sys", "root", "var/tmp", ".singularity.d/env"):
        (folder / name).mkdir(parents=True)
    (folder / "tmp").chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        (folder / "etc" / name).write_text("root:x:0:0::/root:/bin/sh\n" if name == "passwd" else "root:x:0:\n")
    for path in map(Path, _BORROWED):
        inside = folder / path.relative_to("/")
        inside.mkdir(parents=True, exist_ok=True) if path.is_dir() else inside.touch()
    return folder


def _import(lab, runtime):
    root = lab.root / "image"
    if not root.exists():
        shutil.rmtree(make_root(root) / ".singularity.d")
    changes = " ".join(f"-c 'ENV {name}={value}'" for name, value in ENV.items())
    return f"tar -C {root} -c . | {runtime} import {changes} -c 'ENTRYPOINT [\"false\"]' - {IMAGE}"


def start_docker(lab, name):
    host = lab[name]
    flags = "--iptables=false --bridge=none --ip-forward=false --storage-driver=vfs --data-root=/run/data"
    flags += f" --config-file=/run/daemon.json --cgroup-parent={lab.root.name}"
    host.sh(f"echo {{}} >/run/daemon.json; dockerd {flags} >/run/log 2>&1 &")
    wait_until(lambda: host.sh("docker version >/dev/null 2>&1 && echo up || true"), lambda: host.sh("cat /run/log"))
    host.sh(_import(lab, "docker"))


def start_podman(lab, name):
    """Returns the variables that it needs."""
    (lab.root / "storage.conf").write_text('[storage]\ndriver = "vfs"\nrunroot = "/run/p"\ngraphroot = "/run/images"\n')
    (lab.root / "containers.conf").write_text(
        "[containers]\ndefault_ulimits = []\n"
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
        '[network]\nnetwork_config_dir = "/run/networks"\n'
    )
    env = {"CONTAINERS_STORAGE_CONF": f"{lab.root}/storage.conf", "CONTAINERS_CONF": f"{lab.root}/containers.conf"}
    lab[name].sh("".join(f"export {key}={value}; " for key, value in env.items()) + _import(lab, "podman"))
    return env


def apptainer_sandbox(folder):
    root = make_root(folder)
    exports = "".join(f'export {name}="{value}"\n' for name, value in ENV.items())
    (root / ".singularity.d/env/10-image.sh").write_text(exports)
    subprocess.run([APPTAINER / "apptainer", "--quiet", "build", "--sandbox", f"{root}-built", root], check=True)
    return f"{root}-built"


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def remove_cgroups(lab):
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for mount in Path("/sys/fs/cgroup").glob(controllers.removeprefix("name=") or "unified"):
            for group in (Path(f"{mount}{own}") / lab.root.name, mount / lab.root.name):
                for folder in (*group.glob("*/"), group):
                    with contextlib.suppress(OSError):
                        folder.rmdir()
