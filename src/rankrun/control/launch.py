"""Running a job, as its controller or as a member."""

from __future__ import annotations

import os

from rankrun.control.controller import Controller
from rankrun.control.session import Session, hostname
from rankrun.diagnose import verdict
from rankrun.plan.model import Finding
from rankrun.spec import JobSpec
from rankrun.wire.codec import dump


def launch(spec: JobSpec, warnings: list[str]) -> int:
    session = Session(spec)
    for warning in warnings:
        session.console.say(f"warning: {warning}")
    if spec.rendezvous is None:
        return Controller(session, None).run()

    from rankrun.cluster import join
    from rankrun.control.member import Member

    try:
        server = join.try_to_host(spec.rendezvous)
    except OSError as error:
        message = f"cannot listen on port {spec.rendezvous.port}: {os.strerror(error.errno or 0)}"
        fix = "Choose another port on all nodes, and see that only one of them has --node-rank 0."
        session.recorder.event(
            "refused", findings=dump([Finding("join.port-busy", "error", [hostname()], message, fix)])
        )
        return session.conclude(verdict.judge("", session.recorder.events))
    return Controller(session, server).run() if server else Member(session).run()
