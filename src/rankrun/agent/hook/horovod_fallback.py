"""Answering `import horovod` with the built-in one when nothing else does, and the plan did not see it coming."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Fallback:
    """For the end of sys.meta_path. A library gets no answer: many import Horovod just to see whether it is there."""

    def __init__(self, hook_folder: str) -> None:
        self._folder = os.path.join(os.path.dirname(hook_folder), "site-packages")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "horovod" or os.environ.get("RANKRUN_HOROVOD") == "installed":
            return None
        importer = sys._getframe(1)
        while importer.f_back and "importlib" in importer.f_code.co_filename:
            importer = importer.f_back
        if "-packages/" in importer.f_code.co_filename:
            return None
        from importlib.machinery import PathFinder

        if self._folder not in sys.path:
            sys.path.append(self._folder)  # which multiprocessing passes on to its children
            if os.environ.get("RANK") == "0":
                print("rankrun: note: Horovod is not installed, so the built-in one is used.", file=sys.stderr)
        return PathFinder.find_spec(name, [self._folder])
