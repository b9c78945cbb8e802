"""The GID that each RoCE port sends from.

Its index depends on the order in which addresses were added, so it differs between nodes, pods and even ports, while
every library takes a single index for all the ports of a process.
"""

from __future__ import annotations

import ipaddress
import itertools
from collections import Counter

from rankrun.plan import gpus, interfaces, nccl, remedies
from rankrun.plan.rdma import ports as rdma_ports
from rankrun.plan.rdma.ports import Choice, routable
from rankrun.plan.sheet import Sheet
from rankrun.wire.facts import Address, Gid, Qos, RdmaPort

_OTHERS = ("UCX_IB_GID_INDEX", "NVSHMEM_IB_GID_INDEX", "OMPI_MCA_btl_openib_gid_index")


def apply(sheet: Sheet, choice: Choice) -> None:
    ports = choice.ports
    best = [gid for port in ports if (gid := best_gid(sheet, port))]
    for name in ("NCCL_IB_GID_INDEX", *_OTHERS):
        _check_given(sheet, name, ports)
    asked = nccl.number(sheet.node.value("NCCL_IB_GID_INDEX"))
    if asked is not None and asked >= 0:
        rdma_ports.name_them(sheet, ports, choice.reason)
        if all(any(gid.slot == asked for gid in routable(port)) for port in ports):
            _export(sheet, asked, "follows NCCL_IB_GID_INDEX", _OTHERS)
        return
    if len(best) < len(ports):  # the table could not be read
        rdma_ports.name_them(sheet, ports, choice.reason)
        return

    slots = Counter(gid.slot for gid in best)
    reason = f"the RoCE v2 GID of {best[0].address}" + f" on {best[0].interface}" * bool(best[0].interface)
    by_itself = _let_nccl_choose(sheet, ports, best, steer=len(slots) > 1)
    if len(slots) == 1:
        rdma_ports.name_them(sheet, ports, choice.reason)
        if by_itself:
            reason += "; this NCCL finds it by itself"
        _export(sheet, best[0].slot, reason, _OTHERS if by_itself else ("NCCL_IB_GID_INDEX", *_OTHERS))
    elif by_itself:  # so do UCX and NVSHMEM
        rdma_ports.name_them(sheet, ports, f"{choice.reason}; their GID indexes differ, and NCCL finds each")
    elif len(sheet.ranks) >= len(ports) and not sheet.given("NCCL_IB_HCA"):
        _port_for_each_rank(sheet, ports, best)
    else:
        slot = slots.most_common(1)[0][0]
        alike = [port for port, gid in zip(ports, best) if gid.slot == slot]
        rdma_ports.name_them(sheet, alike, f"the ports whose GID index is {slot}")
        _export(sheet, slot, "the RoCE v2 GID of the chosen ports", ("NCCL_IB_GID_INDEX", *_OTHERS))
        odd = ", ".join(port.name for port in ports if port not in alike)
        message = f"GID indexes differ between ports and this NCCL takes one for all, so {odd} cannot be used"
        sheet.warn(
            "rdma.gid-differs", message, "Use NCCL 2.26.2 or later, or one rank for each port and no NCCL_IB_HCA."
        )


def best_gid(sheet: Sheet, port: RdmaPort) -> Gid | None:
    wanted = [*sheet.options.network, sheet.node.value("NCCL_IB_ADDR_RANGE")]
    pcp = (sheet.facts.qos or {}).get(port.name, Qos()).trust == "pcp"
    wants_v6 = sheet.node.value("NCCL_IB_ADDR_FAMILY") == "AF_INET6"

    def preference(gid: Gid) -> tuple[object, ...]:
        return (
            not any(interfaces.matches(Address(gid.interface, gid.address, 0), entry) for entry in wanted if entry),
            gid.address.startswith("169.254."),
            (":" in gid.address) != wants_v6,
            pcp and not is_vlan(gid),  # only a VLAN tag can carry the priority then
            gid.slot,
        )

    return min(routable(port), key=preference, default=None)


def is_vlan(gid: Gid) -> bool:
    return "." in gid.interface or "vlan" in gid.interface


def _export(sheet: Sheet, slot: int, reason: str, names: tuple[str, ...]) -> None:
    for name in names:
        sheet.derive(name, str(slot), reason)


def _let_nccl_choose(sheet: Sheet, ports: list[RdmaPort], best: list[Gid], steer: bool) -> bool:
    """Whether this node's NCCL is known to pick these very GIDs. With `steer`, helps it to if that is possible."""
    version = nccl.version(sheet.facts)
    if version is None or version < nccl.CHOOSES_GID or sheet.node.value("NCCL_IB_ROCE_VERSION_NUM") not in ("", "2"):
        return False
    has_gaps = any([gid.slot for gid in port.gids or ()] != list(range(len(port.gids or ()))) for port in ports)
    if has_gaps and version < nccl.SKIPS_EMPTY_SLOTS:
        return False

    def picks_them(family: str, subnet: str) -> bool:
        def fits(gid: Gid) -> bool:
            within = "/" not in subnet or interfaces.matches(Address("", gid.address, 0), subnet)
            return gid.version == 2 and (":" in gid.address) == (family == "AF_INET6") and within

        return all(next(filter(fits, port.gids or ()), None) == gid for port, gid in zip(ports, best))

    family, subnet = sheet.node.value("NCCL_IB_ADDR_FAMILY"), sheet.node.value("NCCL_IB_ADDR_RANGE")
    if picks_them(family, subnet):
        return True
    if not steer or family or subnet or len({":" in gid.address for gid in best}) > 1:
        return False
    family, subnet = "AF_INET6" if ":" in best[0].address else "AF_INET", _covering(best)
    if not picks_them(family, subnet):
        return False
    sheet.derive("NCCL_IB_ADDR_FAMILY", family, "so that NCCL picks each port's routable GID")
    sheet.derive("NCCL_IB_ADDR_RANGE", subnet, "so that NCCL picks each port's routable GID")
    return True


def _covering(gids: list[Gid]) -> str:
    try:
        network = ipaddress.ip_network(gids[0].address)
        while not all(ipaddress.ip_address(gid.address) in network for gid in gids):
            network = network.supernet()
    except ValueError:
        return ""
    return str(network)


def _port_for_each_rank(sheet: Sheet, ports: list[RdmaPort], best: list[Gid]) -> None:
    devices = gpus.visible(sheet.facts)
    load = Counter[str]()
    reason = "GID indexes differ between ports, so each rank gets the nearest port alone"
    for rank in sheet.ranks:
        path = devices[rank.local_rank].gpu.place.path.split("/") if rank.local_rank < len(devices) else []

        def distance(index: int, path: list[str] = path) -> tuple[int, int]:
            steps = zip(path, ports[index].place.path.split("/"))
            return -len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], steps))), load[ports[index].name]

        index = min(range(len(ports)), key=distance)
        name, slot = ports[index].name, str(best[index].slot)
        load[name] += 1
        values = {"NCCL_IB_HCA": f"={name}", "NCCL_IB_GID_INDEX": slot, **dict.fromkeys(_OTHERS, slot)}
        values.update(dict.fromkeys(("UCX_NET_DEVICES", "NVSHMEM_HCA_LIST", "OMPI_MCA_btl_openib_if_include"), name))
        for variable, value in values.items():
            if not sheet.given(variable):
                sheet.set_for(rank, variable, value, reason)


def _check_given(sheet: Sheet, name: str, ports: list[RdmaPort]) -> None:
    given = sheet.given(name)
    if given is None:
        return
    sheet.keep(name)
    slot = nccl.number(given.value)
    if slot is None and name.startswith("NCCL"):
        sheet.warn("rdma.gid-wrong", f"{name}={given.value} is no number, so NCCL reads it as 0", f"Unset {name}.")
    for port in ports if slot is not None and slot >= 0 else ():
        gid, best = next((gid for gid in port.gids or () if gid.slot == slot), None), best_gid(sheet, port)
        if port.gids is not None and gid not in routable(port):
            what = "an empty slot" if gid is None else "a RoCE v1 GID" if gid.version == 1 else "a link-local GID"
            fix = f"Remove it, and rankrun chooses on each node; here the right one is {best.slot}." if best else ""
            message = f"{name}={given.value} ({given.reason}) is {what} on {port.name}, so connections may hang"
            sheet.warn("rdma.gid-wrong", message, fix or remedies.addresses(None))
            return
