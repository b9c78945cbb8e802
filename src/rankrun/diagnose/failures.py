"""Each rank's own account of how it failed, before any is compared with another."""

from __future__ import annotations

import json
import re
import signal
from typing import Any, NamedTuple

from rankrun import text
from rankrun.diagnose import signatures
from rankrun.diagnose.signatures import ROOT, Signature
from rankrun.wire.codec import load
from rankrun.wire.evidence import Frame, Memory, own_frame

Event = dict[str, Any]

# No echo and no teardown ends a process with one of these.
_OWN_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_CRASHES = {
    signal.SIGSEGV: "crashed with a segmentation fault (SIGSEGV)",
    signal.SIGABRT: "aborted (SIGABRT)",
    signal.SIGBUS: "crashed with a bus error (SIGBUS)",
    signal.SIGILL: "ran an instruction that this CPU lacks (SIGILL)",
    signal.SIGFPE: "crashed with an arithmetic error (SIGFPE)",
}
_NATIVE = "The fault is in native code called from there. Check that extensions were built for this framework version."
# Lines older than this, in seconds, say nothing about why a rank exited.
_FRESH = 10.0


class Failure(NamedTuple):
    node: str
    rank: int
    at: float
    slack: float  # how far off `at` can be
    kind: str
    what: str  # completes "n1:3 ..."
    status: int
    frame: Frame | None = None
    evidence: list[str] = []
    signature: Signature | None = None
    remedy: str = ""
    details: dict[str, Any] = {}
    certain: bool = False  # it cannot be our teardown's doing, however late it was seen

    @property
    def role(self) -> str:
        return self.signature.role if self.signature else ROOT

    @property
    def likeness(self) -> tuple[object, ...]:
        return self.kind, self.status, re.sub(r"\d+", "", self.what), self.frame and self.frame[:2]


def status(code: int) -> int:
    return 128 - code if code < 0 else code


def of_rank(raised: list[Event], doomed: bool, exited: Event | None) -> Failure | None:
    """`raised` is every exception that its hook reported."""
    failed = bool(exited and exited["code"] and not exited["forced"])
    memory = load(Memory, exited["memory"]) if exited else Memory()
    uncaught = next((event for event in reversed(raised) if event["uncaught"]), None)
    if uncaught and doomed:
        earlier = (
            event for event in raised if (event["type"], event["message"]) == (uncaught["type"], uncaught["message"])
        )
        return _exception({**uncaught, "at": next(earlier)["at"]}, exited, memory)
    closing = next((event for event in reversed(raised) if not event["uncaught"]), None)
    if exited and failed and not (closing and exited["stopped"]):
        if closing and exited["code"] > 0:
            return _exception(closing, exited, memory)
        return _exit(exited, memory)
    return None


def while_closing(raised: list[Event], exited: Event | None) -> Failure | None:
    """An exception that made the rank close its process group, although we never saw it end the rank."""
    closing = next((event for event in reversed(raised) if not event["uncaught"]), None)
    return _exception(closing, exited, Memory()) if closing else None


def _exception(event: Event, exited: Event | None, memory: Memory) -> Failure:
    frames, lines = load(list[Frame], event["frames"]), event["traceback"].rstrip().splitlines()
    own_status = exited and exited["code"] > 0 and not exited["stopped"]
    code = exited["code"] if exited and own_status else event["code"]
    # The messages of the whole chain, but no line of source.
    signature = signatures.recognise("\n".join(line for line in lines if not line.startswith("    ")))
    if signature and signature.id == "loader.died" and exited:  # the worker itself may have said more
        signature = (
            signatures.recognise("\n".join(line for line in exited["last_lines"] if "us error" in line)) or signature
        )
    said = event["message"].strip().splitlines() or [""]
    # tf.function puts a traceback first.
    gist = said[-1].strip().removeprefix(f"{event['type']}: ") if said[0] == "in user code:" else said[0]
    headline = ": ".join(filter(None, (event["type"], gist[:200])))
    kind, what = (
        ("exit", f"exited with status {code}") if event["type"] == "SystemExit" else ("exception", f"raised {headline}")
    )
    failure = Failure(
        event["node"], event["rank"], event["at"], event["slack"], kind, what, code, own_frame(frames), lines
    )
    return _explained(failure._replace(signature=signature), memory)


def _exit(event: Event, memory: Memory) -> Failure | None:
    code, lines, frames = event["code"], event["last_lines"], load(list[Frame], event["frames"])
    # A wrapper reports its child's signal as a status.
    number = -code if code < 0 else code - 128 if code - 128 in (*_CRASHES, signal.SIGKILL) else 0
    certain = number in _OWN_SIGNALS
    if event["stopped"] and not certain:
        return None
    recorded = _recorded(event["error_file"]) if event["error_file"] else []
    fresh = recorded or (lines[-25:] if event["quiet_for"] < _FRESH else [])
    what = f"exited with status {code}"
    failure = Failure(
        event["node"], event["rank"], event["at"], event["slack"], "exit", what, status(code), certain=certain
    )
    failure = failure._replace(
        evidence=recorded or lines, signature=None if certain else signatures.recognise("\n".join(fresh))
    )
    if number == signal.SIGKILL:
        return _killed(failure, memory)
    if number:
        stack = [f'  File "{frame.file}", line {frame.line} in {frame.function}' for frame in reversed(frames)]
        evidence = [*lines[-8:], f"Fatal Python error: {event['fatal']}", *stack] if stack else lines
        what = _CRASHES.get(
            signal.Signals(number) if number < 32 else signal.SIGKILL, f"was killed by {text.signal_name(number)}"
        )
        remedy = _NATIVE if number in _CRASHES else "The signal did not come from rankrun."
        failure = failure._replace(kind="signal", what=what, frame=own_frame(frames), evidence=evidence, remedy=remedy)
        failure = failure._replace(details={"signal": text.signal_name(number)})
    elif (recorded or code == 1) and (printed := _printed_exception(fresh)):
        failure = failure._replace(kind="exception", what=f"raised {printed[0]}", frame=printed[1])
    return _explained(failure, memory, bus_error=number == signal.SIGBUS)


def _killed(failure: Failure, memory: Memory) -> Failure:
    if memory.oom_kill:
        return _out_of_memory(failure._replace(what="was killed by the kernel for lack of memory"), memory)
    if memory.oom_kill is None:
        remedy = "This node does not say whether the kernel did it for memory: look in dmesg."
    else:
        remedy = "The kernel reports no out-of-memory kill, so a person or another program sent it."
    return failure._replace(kind="killed", what="was killed with SIGKILL", remedy=remedy, details={"signal": "SIGKILL"})


def _out_of_memory(failure: Failure, memory: Memory) -> Failure:
    sizes = {"limit": memory.limit, "peak": memory.peak, "this rank's peak": memory.rank_peak}
    figures = ", ".join(f"{name} {text.size(size)}" for name, size in sizes.items() if size)
    return failure._replace(
        kind="oom",
        what=f"{failure.what} ({figures})",
        remedy="Ask for more memory, or use fewer ranks or loader workers on a node.",
        details={"memory_limit": memory.limit, "memory_peak": memory.peak or memory.rank_peak},
    )


def _explained(failure: Failure, memory: Memory, bus_error: bool = False) -> Failure:
    """With what the catalogue and the node's memory add."""
    id = failure.signature.id if failure.signature else ""
    if failure.signature:
        failure = failure._replace(
            remedy=failure.signature.remedy, kind="loader" if id.startswith("loader.") else failure.kind
        )
    if id in ("loader.killed", "loader.died") and memory.oom_kill:
        return _out_of_memory(failure._replace(what="lost a data loader to the kernel's out-of-memory killer"), memory)
    full = memory.shm_size and memory.shm_least_free is not None and memory.shm_least_free < memory.shm_size / 20
    if memory.shm_size and (id in ("loader.bus-error", "nccl.shm") or (bus_error and full)):
        remedy = "Enlarge /dev/shm (--shm-size for a container), or use fewer loader workers or smaller batches."
        what = f"ran out of /dev/shm ({text.size(memory.shm_size)}) and {failure.what}"
        return failure._replace(kind="shm", what=what, remedy=remedy, details={"shm_size": memory.shm_size})
    if bus_error:
        return failure._replace(remedy="A mapped file was cut short or could not grow: /dev/shm, or a data file.")
    return failure


def _recorded(content: str) -> list[str]:
    """From the file that torch's @record writes, in either of its forms."""
    try:
        message = json.loads(content)["message"]
        if isinstance(message, dict):
            message = message.get("extraInfo", {}).get("py_callstack") or message["message"]
        return str(message).rstrip().splitlines()
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []


def _printed_exception(lines: list[str]) -> tuple[str, Frame | None] | None:
    """For ranks without the hook: a traceback that the output ends with."""
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in lines]
    found = [(index, re.match(r' +File "(.*)", line (\d{1,9}), in (.*)', line)) for index, line in enumerate(lines)]
    places = [(index, Frame(match[1], int(match[2]), match[3])) for index, match in found if match]
    rest = [line for line in lines[places[-1][0] :] if not line.startswith(" ")] if places else []
    if not 0 < len(rest) <= 3 or not re.match(r"[\w.]+(:|$)", rest[0]):
        return None
    return rest[0][:200], own_frame([frame for _, frame in reversed(places)])
