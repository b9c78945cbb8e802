"""Steering RoCE traffic into a priority, which is to say a queue that the network keeps lossless.

A card that trusts DSCP looks up the traffic class's top six bits in its table. One that trusts PCP takes the service
level, and needs a VLAN tag to carry it. Setting both covers both.
"""

from __future__ import annotations

from collections import Counter

from rankrun import text
from rankrun.plan import nccl
from rankrun.plan.rdma import gids
from rankrun.plan.rdma.ports import Choice
from rankrun.plan.sheet import Sheet
from rankrun.wire.facts import Qos

_CLASSES = ("NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", "NVSHMEM_IB_TRAFFIC_CLASS")
_LEVELS = ("NCCL_IB_SL", "UCX_IB_SL", "NVSHMEM_IB_SL", "OMPI_MCA_btl_openib_ib_service_level")
_USUAL_DSCPS = (24, 26, 32, 40, 46, 48)


def apply(used: list[tuple[Sheet, Choice]]) -> str:
    """Returns the priorities in use, for the summary."""
    priorities, lossless = {}, {}
    for sheet, choice in used:
        cards = [(sheet.facts.qos or {}).get(port.name, Qos()) for port in choice.ports]
        priorities[sheet] = _steer(sheet, choice, cards)
        if (known := _lossless(cards)) is not None:
            lossless[sheet] = text.ranges(known) or "none"
    fix = "Have the nodes' QoS settings made the same."
    if odd := _odd_ones(lossless):
        for sheet, usual in odd:
            sheet.warn(
                "roce.nodes-disagree", f"its lossless priorities are {lossless[sheet]}, and others' {usual}", fix
            )
    else:
        chosen = {sheet: str(priority or 0) for sheet, priority in priorities.items()}
        for sheet, usual in _odd_ones(chosen):
            message = f"sends in priority {chosen[sheet]}, and other nodes in {usual}"
            sheet.warn("roce.nodes-disagree", message, "Give all the same --roce-priority.")
    return text.ranges(priority for priority in priorities.values() if priority is not None)


def _odd_ones(values: dict[Sheet, str]) -> list[tuple[Sheet, str]]:
    usual = next(iter(Counter(values.values()).most_common(1)), ("", 0))[0]
    return [(sheet, usual) for sheet, value in values.items() if value != usual]


def _lossless(cards: list[Qos]) -> set[int] | None:
    known = [set(card.lossless) for card in cards if card.lossless is not None]
    return set.intersection(*known) if known else None


def _priority_of(dscp: int, card: Qos) -> int:
    """Of several entries for one DSCP the highest applies, and one with none follows the default table."""
    return max((entry[-1] for entry in card.dscp or () if entry[:1] == [dscp]), default=dscp >> 3)


def _steer(sheet: Sheet, choice: Choice, cards: list[Qos]) -> int | None:
    lossless, asked = _lossless(cards), sheet.options.roce_priority
    given = sheet.prevailing("NCCL_IB_TC", "roce_priority")
    if given:
        priority = _follow(sheet, given.value, cards, lossless)
    elif asked is not None:
        priority = _set(sheet, asked, cards, f"--roce-priority {asked}")
    elif lossless and len(lossless) == 1:
        priority = _set(sheet, min(lossless), cards, f"priority {min(lossless)} is the only lossless one")
    else:
        if lossless and 0 not in lossless:
            message = f"priorities {text.ranges(lossless)} are lossless, but traffic stays in 0, which is not"
            sheet.warn("roce.not-lossless", message, "Choose one with --roce-priority.")
        return None
    if priority is None:
        return None
    if lossless is not None and priority not in lossless and (lossless or not given):
        fix = (
            f"Use --roce-priority {min(lossless)}."
            if lossless
            else "PFC is off for all: ask how the network is set up."
        )
        sheet.warn("roce.not-lossless", f"priority {priority} is not lossless here", fix)
    for port, card in zip(choice.ports, cards):
        gid = gids.best_gid(sheet, port)
        if priority and card.trust == "pcp" and gid and gid.interface and not gids.is_vlan(gid):
            message = f"{port.name} trusts PCP, but {gid.interface} seems to have no VLAN tag to carry the priority"
            sheet.warn("roce.no-vlan", message, "Have it set to trust DSCP (mlnx_qos --trust dscp), or use a VLAN.")
            break
        if card.forced_class is not None and (forced := _priority_of(card.forced_class >> 2, card)) != priority:
            message = f"the driver forces traffic class {card.forced_class} (priority {forced}) on {port.name}"
            sheet.warn(
                "roce.forced-class", message, f"It may override priority {priority}: use --roce-priority {forced}."
            )
            break
    return priority


def _set(sheet: Sheet, priority: int, cards: list[Qos], why: str) -> int:
    fitting = [dscp for dscp in range(64) if all(_priority_of(dscp, card) == priority for card in cards)]
    # The switches are most likely set up for a DSCP that the administrator put in the table.
    listed = [dscp for dscp in fitting if any([dscp, priority] in (card.dscp or ()) for card in cards)]
    dscp = min(listed or fitting or [8 * priority], key=lambda dscp: (dscp != 8 * priority, dscp))
    if not fitting:
        message = f"no DSCP leads to priority {priority} on all of this node's ports"
        sheet.warn("roce.no-dscp", message, f"Have one mapped: dcb app add dev NIC dscp-prio {dscp}:{priority}")
    if any(card.dscp is None for card in cards):
        message = (
            f"the DSCP table could not be read, so priority {priority} is reached by the default one (DSCP {dscp})"
        )
        sheet.note("roce.default-table", message)
    table = "this node's table" if listed else "the default table"
    for name in _CLASSES:
        sheet.derive(name, str(dscp << 2), f"{why}: DSCP {dscp} in {table}", "roce_priority")
    for name in _LEVELS:
        sheet.derive(name, str(priority), f"{why}, for cards that trust PCP", "roce_priority")
    return priority


def _follow(sheet: Sheet, value: str, cards: list[Qos], lossless: set[int] | None) -> int | None:
    """The user or the site chose NCCL's class. Check it, and send the other libraries the same way."""
    sheet.keep("NCCL_IB_TC")
    sheet.keep("NCCL_IB_SL")
    chosen, level = nccl.number(value), nccl.number(sheet.node.value("NCCL_IB_SL"))
    if chosen is None or not 0 <= chosen < 256:
        sheet.warn(
            "roce.bad-class", f"NCCL_IB_TC={value} is not a traffic class", "Remove it, and use --roce-priority."
        )
        return None
    card = cards[0]
    priority = _priority_of(chosen >> 2, card)
    meant = _priority_of(chosen, card) if chosen < 64 else priority
    if meant != priority and (meant in lossless and priority not in lossless if lossless else chosen in _USUAL_DSCPS):
        message = f"NCCL_IB_TC={value} looks like a DSCP; as a class it means priority {priority}, not {meant}"
        sheet.warn("roce.dscp-as-class", message, f"Write NCCL_IB_TC={chosen << 2}, or use --roce-priority {meant}.")
        return None
    for name in _CLASSES[1:]:
        sheet.derive(name, str(chosen), "follows NCCL_IB_TC")
    for name in _LEVELS[1:] if level is not None else ():
        sheet.derive(name, str(level), "follows NCCL_IB_SL")
    return (level or 0) & 7 if card.trust == "pcp" else priority
