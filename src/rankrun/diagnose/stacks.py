"""Stacks in words: equal ones grouped, and the odd rank named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rankrun import errors, text
from rankrun.diagnose.cause import Cause
from rankrun.wire.evidence import Frame, Stack, own_frame

_MOST_GROUPS, _MOST_TENSORS = 6, 4


class Group(NamedTuple):
    ranks: list[int]
    doing: str  # as said of one rank
    stack: Stack | None
    waits: bool
    abnormal: bool

    def sentence(self, nodes: Mapping[int, str]) -> str:
        one = len(self.ranks) == 1
        who = f"{text.machine(nodes.get(self.ranks[0], '?'))}:{self.ranks[0]}" if one else text.ranks(self.ranks)
        verb, _, rest = self.doing.partition(" ")
        return f"{who} {verb if one else _PLURALS[verb]} {rest}"


_PLURALS = {"is": "are", "waits": "wait", "holds": "hold", "spins": "spin", "has": "have", "gave": "gave"}


def waits(stack: Stack) -> bool:
    return stack.state not in "TD" and bool(stack.call or (stack.collective and stack.collective.pending))


def _doing(stack: Stack) -> str:
    frame = own_frame(stack.frames)
    where = f" in {frame.place}" if frame else ""
    if stack.state in "Tt":
        return f"is stopped (SIGSTOP or a debugger){where}"
    if stack.state == "D":
        return f"is stuck in the kernel (D state{', ' * bool(stack.kernel)}{stack.kernel}){where}"
    if waits(stack):
        pending = stack.collective if stack.collective and stack.collective.pending else None
        name = stack.call or (pending.name if pending else "")
        if pending:
            name = f"{name if name == 'barrier' else pending.name} #{pending.number}"
            name += f" of group {pending.group}" * (pending.group != "0")
        return f"waits in {name}" + (f" at {frame.place.partition(', ')[2]}" if frame else "")
    if stack.exiting:
        return "has finished the script and not yet exited"
    if stack.holds_gil:
        return f"holds the GIL in native code{where}"
    if not frame:
        return "gave no stack"
    return f"spins{where}" if stack.polling and stack.state == "R" else f"is{where}"


def grouped(stacks: list[Stack], finished: list[int]) -> list[Group]:
    """Those that wait first, then by size. `finished` are the ranks that have exited with 0."""
    groups: dict[str, Group] = {}
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        doing, pending = _doing(stack), stack.collective and stack.collective.pending
        # One collective is one group, from whichever line each rank entered it.
        key = doing.partition(" at ")[0] if pending else doing.replace("spins", "is", 1)
        abnormal = stack.state in "TD" or (stack.holds_gil and not waits(stack))
        groups.setdefault(key, Group([], doing, stack, waits(stack), abnormal)).ranks.append(stack.rank)
    found = sorted(groups.values(), key=lambda group: (not group.waits, -len(group.ranks)))
    return found + [Group(sorted(finished), "has exited with status 0", None, False, False)] * bool(finished)


def odd_one(groups: list[Group]) -> Group | None:
    """The group of one rank that the others are held up by, if the stacks leave no doubt."""
    abnormal = [group for group in groups if group.abnormal]
    others = [group for group in groups if not group.waits]
    if abnormal:
        suspects = abnormal
    elif others and len(others) < len(groups):
        suspects = others
    elif (
        len(groups) == 2 and len(groups[0].ranks) > 1 and groups[1].stack
    ):  # all wait, or none does: the lone dissenter
        suspects = groups[1:]
    else:
        suspects = [group for group in groups if group.stack] if not any(group.waits for group in groups) else []
    return suspects[0] if len(suspects) == 1 and len(suspects[0].ranks) == 1 else None


def listing(frames: list[Frame]) -> list[str]:
    """As a traceback reads, the innermost last."""
    lines = []
    for frame in reversed(frames):
        if "/_rankrun_hook/" not in frame.file:
            lines += [
                f'  File "{frame.file}", line {frame.line}, in {frame.function}',
                *[f"    {frame.source}"] * bool(frame.source),
            ]
    return lines


def stall(stacks: list[Stack], finished: list[int], nodes: Mapping[int, str]) -> Cause:
    groups = grouped(stacks, finished)
    odd = odd_one(groups)
    shown = groups[:_MOST_GROUPS]
    if odd and odd not in shown:
        shown[-1] = odd
    summary = "; ".join(group.sentence(nodes) for group in shown)
    summary += f"; and {len(groups) - len(shown)} more places" * (len(groups) > len(shown))
    example = (odd or next((group for group in groups if not group.waits and group.stack), groups[0])).stack
    evidence = listing(example.frames) if example else []
    for thread in example.threads[1:] if example and odd else ():  # the other half of a deadlock
        if (frame := own_frame(thread.frames)) and not frame.in_library:
            evidence.append(f"thread {thread.name} is in {frame.place}")
    cause = Cause("hang", summary, errors.HANG, notes=_missing(stacks, nodes), evidence=evidence)
    cause = cause._replace(log_of=example and example.rank)
    if odd:
        [rank] = odd.ranks
        frame = own_frame(odd.stack.frames) if odd.stack else None
        return cause._replace(node=nodes.get(rank), rank=rank, frame=frame, remedy=_remedy(odd))
    if all(group.waits for group in groups):
        alike = len(groups) == 1
        remedy = "All entered the same call: suspect the network, or unequal sizes." if alike else _SAME_ORDER
        cause = cause._replace(remedy=remedy)
    return cause._replace(notes=[*cause.notes, "The stacks do not single out one rank."])


def _missing(stacks: list[Stack], nodes: Mapping[int, str]) -> list[str]:
    """Which of Horovod's tensors wait for which ranks. One that has joined holds none up."""
    holders: dict[tuple[str, tuple[int, ...]], set[int]] = {}
    for stack in stacks:
        for tensor in sorted(stack.tensors, key=lambda tensor: not tensor.awaited):
            holders.setdefault((tensor.name, tuple(tensor.members)), set()).add(stack.rank)
    joined = holders.pop(("<join>", ()), set())
    notes = []
    for (name, members), ranks in holders.items():
        if absent := set(members or nodes) - ranks - joined:
            notes.append(
                f"Horovod's {name!r} was submitted by {text.ranks(ranks)}, and is missing from {text.ranks(absent)}."
            )
        if len(notes) > _MOST_TENSORS:
            return [*notes[:-1], "More tensors are missing."]
    return notes


_SAME_ORDER = "Every rank must call the same collectives in the same order: look for a branch that depends on the rank."


def _remedy(odd: Group) -> str:
    if odd.stack is None or odd.stack.exiting:
        return "Give every rank the same number of steps."
    if odd.stack.state == "T":
        return "Send it SIGCONT, and find out who stopped it."
    if odd.stack.state == "D":
        return "It waits for a disk, a network mount or a driver: see dmesg on its node."
    if not odd.stack.threads:
        return "Only Python ranks give stacks. For one without the hook, install py-spy."
    return _SAME_ORDER if odd.waits else ""
