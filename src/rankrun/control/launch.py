"""Running or planning a job, as its controller or as a member."""

from __future__ import annotations

import os

from rankrun.control.controller import Controller
from rankrun.control.session import Session
from rankrun.diagnose import verdict
from rankrun.plan.model import Finding, Node, Plan
from rankrun.spec import JobSpec
from rankrun.wire.codec import dump


def launch(spec: JobSpec, warnings: list[str]) -> int:
    controller = _lead(spec, warnings)
    return controller if isinstance(controller, int) else controller.run()


def survey(spec: JobSpec, warnings: list[str]) -> tuple[list[Node], Plan] | int:
    """The nodes and their plan; or an exit status, if there is no plan for this launcher to show."""
    controller = _lead(spec, warnings)
    return controller if isinstance(controller, int) else controller.survey()


def _lead(spec: JobSpec, warnings: list[str]) -> Controller | int:
    """If another launcher leads, this one follows it to the end and returns the exit status."""
    session = Session(spec)
    for warning in warnings:
        session.console.say(f"warning: {warning}")
    if spec.rendezvous is None:
        return Controller(session, None)

    from rankrun.cluster import join
    from rankrun.control.member import Member

    try:
        server = join.try_to_host(spec.rendezvous)
    except OSError as error:
        message = f"cannot listen on port {spec.rendezvous.port}: {os.strerror(error.errno or 0)}"
        fix = "Choose another port on all nodes, and see that only one of them has --node-rank 0."
        finding = Finding("join.port-busy", "error", [session.name], message, fix)
        session.recorder.event("refused", findings=dump([finding]))
        return session.conclude(verdict.judge("", session.recorder.events))
    return Controller(session, server) if server else Member(session).run()
