"""The first code to run on a node. Its text is sent to a bare interpreter, so it imports nothing of ours."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class MemoryImporter:
    """Imports from source text, keyed by path ("rankrun/agent/main.py"). Nothing is written to the node's disks."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for origin, is_package in ((stem + ".py", False), (stem + "/__init__.py", True)):
            if origin in self.sources:
                return ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        return None

    def get_source(self, name: str) -> str:
        return self.sources[name.replace(".", "/") + ".py"]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        origin = module.__spec__.origin
        exec(compile(self.sources[origin], f"<{origin}>", "exec", dont_inherit=True), module.__dict__)


def boot(size: int) -> None:
    import json
    import zlib

    sys.meta_path.insert(0, MemoryImporter(json.loads(zlib.decompress(sys.stdin.buffer.read(size)))))
    __import__("rankrun.agent.main", fromlist=["main"]).main()
