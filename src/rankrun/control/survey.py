"""The nodes, reached as for a job, for a command that starts none: plan, doctor, check and setup."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rankrun.control import planning
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.muster import Muster
from rankrun.control.session import Session
from rankrun.errors import COULD_NOT_START, Exit
from rankrun.plan.model import Plan
from rankrun.record.recorder import new_run_id
from rankrun.spec import JobSpec
from rankrun.wire import messages as m


class Survey:
    def __init__(self, session: Session, server: socket.socket | None) -> None:
        self.session, self.fleet, self._run_id = session, Fleet(session), new_run_id()
        self.status = COULD_NOT_START  # for the launchers that joined
        self.signal = 0
        session.on_signals(self._signalled)
        self.muster = Muster(session, self.fleet, self._run_id, server, self.cancelled)

    def cancelled(self) -> bool:
        return bool(self.signal)

    def plan(self, peers: list[Peer], spec: JobSpec | None = None) -> Plan:
        spec = spec or self.session.spec
        if spec.recovery.active:
            peers = peers[: spec.recovery.most_nodes]
        return planning.make(spec, self.fleet, self._run_id, peers, self.cancelled)

    def _signalled(self, number: int) -> None:
        if number not in self.session.spec.notify_signals:
            self.signal = self.signal or number


@contextmanager
def surveying(session: Session, server: socket.socket | None) -> Iterator[Survey]:
    survey = Survey(session, server)
    try:
        yield survey
        survey.fleet.ask_all(m.Finish(), m.Finished, session.spec.node_timeout)
        what = "the plan" if session.spec.command == "plan" else "the results"
        survey.fleet.tell_joined(m.Outcome(survey.status, f"see {what} on {session.name}", {}))
    finally:
        survey.muster.close()
        session.console.close()
    if survey.signal:
        raise Exit(128 + survey.signal)
