"""The packages and libraries that ranks would load, found without loading any."""

from __future__ import annotations

import os
import re

from rankrun.agent import commands
from rankrun.agent.probes import files
from rankrun.wire.facts import HorovodBuild, Software
from rankrun.wire.messages import Program

_PACKAGE = re.compile(
    r"(torch|tensorflow|tf_nightly|nvidia_nccl|horovod)(?:_(?:cpu|gpu|rocm|cu\d+))?-([^-]+)\.dist-info"
)
_LIBRARIES = ("libibverbs.so", "libnccl", "libfabric.so")
_USUAL_FOLDERS = ("/usr/lib64", "/usr/lib", f"/usr/lib/{os.uname().machine}-linux-gnu")


def probe(program: Program) -> Software:
    packages: dict[str, str] = {}
    prefix, *search_path = _python_paths(program) or [""]
    for folder in search_path:
        for match in filter(None, map(_PACKAGE.fullmatch, _names(folder))):
            packages.setdefault(match[1].replace("tf_nightly", "tensorflow"), match[2])
    horovod = _horovod(search_path, packages.get("horovod", "of unknown version"))
    if not files.entries("/sys/class/infiniband"):  # the libraries matter only with RDMA
        return Software(packages, packages.get("nvidia_nccl"), horovod=horovod)

    preferred = [*filter(None, program.env.get("LD_LIBRARY_PATH", "").split(":")), f"{prefix}/lib"]
    cached = re.findall(rb"(/[^\0]*)/lib(?:ibverbs|nccl|fabric)[^\0/]*\0", _bytes("/etc/ld.so.cache"))
    folders = list(dict.fromkeys([*preferred, *map(os.fsdecode, cached), *_USUAL_FOLDERS]))
    found = [f"{folder}/{name}" for folder in folders for name in _names(folder) if name.startswith(_LIBRARIES)]
    names = [os.path.basename(path) for path in found]
    drivers = (name for folder in folders for name in (*_names(folder), *_names(f"{folder}/libibverbs")))
    return Software(
        packages,
        _nccl(packages, found, program),
        verbs=any(name.startswith("libibverbs.so") for name in names),
        providers=sorted({driver[1] for name in drivers if (driver := re.fullmatch(r"lib(\w+)-rdmav\d+\.so", name))}),
        net_plugins=sorted({name for name in names if name.startswith("libnccl-net")}),
        libfabric=any(name.startswith("libfabric.so") for name in names),
        horovod=horovod,
    )


def _horovod(search_path: list[str], version: str) -> HorovodBuild | None:
    """Asking it what it was built with would import a framework. Its extensions' symbols tell as much."""
    folder = next((f"{each}/horovod" for each in search_path if os.path.isdir(f"{each}/horovod/common")), None)
    if folder is None:
        return None
    from rankrun.agent.probes import elf, uses

    parts = [f"{folder}/{framework}" for framework in ("torch", "tensorflow", "mxnet")]
    extensions = [f"{part}/{name}" for part in parts for name in _names(part) if re.fullmatch(r"mpi_lib.*\.so", name)]
    if not extensions:
        return None
    linkage = elf.read(extensions[0])
    return HorovodBuild(version, b"GlooContext" in linkage.names, linkage.needs(*uses.MPI_LIBRARIES))


def _nccl(packages: dict[str, str], libraries: list[str], program: Program) -> str | None:
    """None unless it is certain, because the planner trusts a known version to do more by itself."""
    preloaded = [path for path in re.split("[: ]", program.env.get("LD_PRELOAD", "")) if "libnccl.so" in path]
    if not preloaded and ("nvidia_nccl" in packages or "torch" in packages):
        return packages.get("nvidia_nccl")  # a PyTorch without that package may have NCCL built in
    path = next(iter(preloaded or [path for path in libraries if path.endswith("/libnccl.so.2")]), "")
    match = re.search(r"libnccl\.so\.(\d+\.\d+\.\d+)$", os.path.realpath(path))
    return match[1] if match else None


def _python_paths(program: Program) -> list[str]:
    """The prefix and sys.path of the ranks' interpreter; for other programs, of the first one on the PATH."""
    python = commands.find(
        program.argv[0] if commands.is_python(program.argv[0]) else "python3", program.cwd, program.env
    )
    if python is None:
        return []
    read_end, write_end = os.pipe()
    argv = [python, "-c", "import sys; sys.stdout.write('\\0'.join([''] + [sys.prefix] + sys.path))"]
    try:
        pid = os.posix_spawn(python, argv, program.env, file_actions=[(os.POSIX_SPAWN_DUP2, write_end, 1)])
    except OSError:
        return []
    os.close(write_end)
    with open(read_end, "rb") as answer:
        paths = os.fsdecode(answer.read()).split("\0")[1:]
    os.waitpid(pid, 0)
    return paths


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
