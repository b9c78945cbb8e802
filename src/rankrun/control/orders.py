"""A node's part of a plan, as the order that starts its ranks."""

from __future__ import annotations

import functools

from rankrun import text
from rankrun.control.session import Session
from rankrun.control.watch import sample_interval
from rankrun.plan.model import NodePlan, Plan, exported
from rankrun.wire import messages as m

_numbers = functools.lru_cache(256)(text.numbers)


def start(session: Session, node: NodePlan, plan: Plan) -> m.Start:
    return m.Start(
        [
            m.RankStart(r.rank, exported(r.settings), _numbers(r.cpus.value) if r.cpus else None, r.gpu)
            for r in node.ranks
        ],
        exported(node.settings),
        list(node.unset),
        session.spec.node.hook,
        session.spec.stdin_rank,
        session.draft_interval(plan.world_size),
        session.console.verbatim,
        sample_interval(session, plan.world_size),
        plan.wiring,
        serves_store=node is plan.nodes[0] and "HOROVOD_GLOO_RENDEZVOUS_PORT" in node.settings,
    )
