"""What a diagnosis concludes."""

from __future__ import annotations

from typing import Any, NamedTuple

from rankrun.wire.evidence import Frame


class Cause(NamedTuple):
    kind: str
    summary: str
    status: int = 1
    node: str | None = None
    rank: int | None = None  # None whenever the evidence does not single one out
    frame: Frame | None = None
    notes: list[str] = []
    evidence: list[str] = []
    remedy: str = ""
    details: dict[str, Any] = {}
    log_of: int | None = None  # the rank whose log to read, where that is not the blamed one

    def document(self) -> dict[str, Any]:
        place = dict(zip(("file", "line", "function"), self.frame or (None,) * 3))
        head = {"kind": self.kind, "node": self.node, "rank": self.rank, "summary": self.summary, **place}
        return {**head, "notes": self.notes, "evidence": self.evidence, "remedy": self.remedy, **self.details}
