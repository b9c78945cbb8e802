"""Starts the hook, then removes every trace of how it got here. Any Python must be able to parse this file."""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))

finish = None
if sys.version_info[:2] > (3, 8):  # noqa: UP036
    try:  # noqa: SIM105
        finish = __import__("_rankrun_hook.rank", fromlist=["start"]).start(folder)
    except Exception:  # the hook must never be why a rank fails
        pass

sys.path[:] = [entry for entry in sys.path if entry != folder]
# The rank's own children run without the hook.
others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != folder]
if others:
    os.environ["PYTHONPATH"] = os.pathsep.join(others)
else:
    os.environ.pop("PYTHONPATH", None)

# Give way to the sitecustomize that we shadow. If there is none, `site` expects and ignores this very ImportError.
this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    try:
        if finish:
            finish()
    except Exception:
        pass
    if "RANKRUN_WAITING" in os.environ:  # it must not run the script early
        os._exit(1)
