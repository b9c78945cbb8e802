"""Who takes part in the next attempt, and whether there is one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.control.recovery import Ending, Marks, Policy
from rankrun.control.roster import Roster
from rankrun.spec import Recovery

NAMES = [f"n{n}" for n in range(8)]


@given(st.integers(1, 6), st.lists(st.sets(st.sampled_from(NAMES)), max_size=8))
def test_in_a_job_of_fixed_size_the_survivors_keep_their_places(size, history):
    roster = Roster(Recovery(least_nodes=size, most_nodes=size))
    for present in history:
        chosen = roster.choose(dict.fromkeys(sorted(present), 1))
        assert (chosen is None) == (len(present) < size)
        if chosen:
            assert len(set(chosen) & present) == size == len(chosen)
            assert all(new == old for new, old in zip(chosen, roster.members) if old in present)
            roster.members = chosen


def test_a_suspect_is_used_only_when_needed_and_a_faulty_node_never():
    roster = Roster(Recovery(elastic=True, least_nodes=2, most_nodes=4))
    roster.suspect, roster.faulty = {"n0"}, {"n1"}
    assert roster.choose(dict.fromkeys(["n0", "n1", "n2", "n3"], 1)) == ["n2", "n3"]
    assert roster.choose(dict.fromkeys(["n0", "n1#2", "n2"], 1)) == ["n2", "n0"]
    assert roster.choose(dict.fromkeys(["n1", "n2"], 1)) is None


def ending(node="n0", kind="exception", seconds=5, rank=0):
    cause = {"kind": kind, "node": node, "summary": f"{node}:{rank} raised OSError: sample {rank}", "line": 7}
    return Ending(cause, {node}, seconds, {}, 0)


def decisions(endings, spare):
    recovery = Recovery(max_restarts=9, least_nodes=2, most_nodes=2)
    roster, available = Roster(recovery), dict.fromkeys(NAMES[: 2 + spare], 1)
    roster.members, policy = NAMES[:2], Policy(recovery, roster)
    return "".join("r" if policy.decide(each, available).restart else "-" for each in endings)


@pytest.mark.parametrize(
    ("endings", "spare", "expected"),
    [
        ([ending()] * 3, 0, "rr-"),
        ([ending(f"n{n % 2}", rank=n) for n in range(3)], 1, "rr-"),
        ([ending()] * 3 + [ending("n2")], 1, "rrr-"),  # it was not the node, then
        ([ending(seconds=3600)] * 10, 0, "r" * 9 + "-"),
        ([ending(kind="killed")] * 4, 0, "rrrr"),
    ],
)
def test_when_to_stop(endings, spare, expected):
    assert decisions(endings, spare) == expected


def test_marks_of_progress():
    marks = Marks()
    for line in (b"Epoch 3: 45%", b"{'global_step': 120}", b"iteration  99/1000", b"step=80", b"in step\n    foo(1)"):
        marks.see(line)
    assert marks.highest == {b"epoch": 3, b"step": 120, b"iter": 99}
