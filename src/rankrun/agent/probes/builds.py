"""What each installed framework was built for, read from its files. Importing one takes seconds."""

from __future__ import annotations

import re

from rankrun.agent.probes import files
from rankrun.agent.probes.interpreter import Interpreter
from rankrun.wire.facts import Build

_TENSORFLOW = re.compile(r"(tensorflow|tf_nightly)(_cpu|_gpu|_rocm)?")


def find(python: Interpreter, distributions: dict[str, str]) -> dict[str, Build]:
    found = {}
    if source := _source(python, "torch/version.py"):
        found["torch"] = Build(_value(source, "__version__"), _value(source, "cuda"), bool(_value(source, "hip")))
    version = next((version for name, version in distributions.items() if _TENSORFLOW.fullmatch(name)), "")
    if version and (source := _source(python, "tensorflow/python/platform/build_info.py")):
        rocm = bool(re.search(r"is_rocm_build\W+True", source))
        found["tensorflow"] = Build(version, _value(source, "cuda_version"), rocm, _value(source, "cudnn_version"))
    if "jax" in distributions:
        plugins = " ".join(distributions) + " " + distributions.get("jaxlib", "")
        cuda = re.search(r"(?:jax_|\+)cuda(\d\d)", plugins)
        found["jax"] = Build(distributions["jax"], cuda[1] if cuda else "", "jax_rocm" in plugins)
    return found


def _source(python: Interpreter, relative: str) -> str | None:
    path = python.find(relative)
    return files.read(path) if path else None


def _value(source: str, name: str) -> str:
    """From `name = 'x'`, `name: Optional[str] = 'x'` or `('name', 'x')`."""
    match = re.search(rf"""(?:^{name}\b[^=\n]*=|['"]{name}['"][,:])\s*['"](\d[^'"]*)""", source, re.MULTILINE)
    return match[1] if match else ""
