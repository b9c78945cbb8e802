"""The probes and rules against captures from real machines, which are others' work and not in this repository.

    CAPTURES=FOLDER pytest tests/captures

The probes read sysfs, so a capture of a tool's output is first written out as the sysfs tree that it describes.
"""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lab.sysfs import Tree
from machines import Planned, laptop, software

from rankrun import text
from rankrun.agent.probes import cpus, files, rdma
from rankrun.wire.facts import Cpus, Gpu

CAPTURES = Path(os.environ["CAPTURES"])


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def planned(tree, **changes):
    ports = [port._replace(accessible=True) for port in rdma.ports(str(tree.root))]  # no capture includes /dev
    return Planned(laptop(rdma=ports, **changes))


def unpack(tree, name):
    for path, content in json.loads((CAPTURES / name).read_text()).items():
        tree.write(f"sys/{path}", content)
    return tree


def test_infiniband_beside_a_roce_bond(tree):
    chosen = planned(unpack(tree, "sysfs-h100-ib-plus-roce-bond.json"))["NCCL_IB_HCA"]
    assert chosen.count(":1") == 8 and "bond" not in chosen


def test_omni_path_and_two_port_cards(tree):
    ports = rdma.ports(str(unpack(tree, "sysfs-procfs-hfi1-mlx4-mlx5.json").root))
    assert [(port.name, port.kind) for port in ports][:3] == [
        ("hfi1_0:1", "omnipath"),
        ("mlx4_0:1", "infiniband"),
        ("mlx4_0:2", "infiniband"),
    ]
    assert planned(tree)["NCCL_IB_HCA"] == "=mlx4_0:1,mlx4_0:2"


def test_slow_and_down_roce_ports(tree):
    pattern = r"CA '(\w+)'.*?State: (\w+).*?Rate: (\d+).*?Link layer: (\w+)"
    rows = re.findall(pattern, (CAPTURES / "ibstat-h100-roce-two-down.txt").read_text(), re.DOTALL)
    for name, state, rate, layer in rows:
        tree.hca(name, layer, rate, up=state == "Active")
    expected = {f"{name}:1" for name, state, rate, _ in rows if (state, rate) == ("Active", "400")}
    assert len(rows) == 12 and set(planned(tree)["NCCL_IB_HCA"][1:].split(",")) == expected


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("bare_metal_two_hcas_one_subnet", 3),
        ("bond", 3),
        ("macvlan_pod_a", 5),
        ("macvlan_pod_b", 7),
        ("macvlan_pod_multi_hca", 7),
    ],
)
def test_gid_tables(tree, name, index):
    rows = json.loads((CAPTURES / "gid-layouts.json").read_text())[name]["gids"]
    for device in {row["device"] for row in rows}:
        tree.hca(
            device, gids={r["index"]: (r["address"], r["roce"], r["netdev"]) for r in rows if r["device"] == device}
        )
    assert planned(tree)["NCCL_IB_GID_INDEX"] == str(index)


def bound(tree, numa_cpus, gpu_homes):
    for numa, numbers in numa_cpus.items():
        tree.write(f"sys/devices/system/node/node{numa}/cpulist", text.ranges(numbers))
    places = [files.place(str(tree.root / tree.pci(f"gpu{n}", numa))) for n, numa in enumerate(gpu_homes)]
    cores = cpus.cores([cpu for numbers in numa_cpus.values() for cpu in numbers], str(tree.root))
    return Planned(laptop(cpus=Cpus(cores), gpus=[Gpu("nvidia", "GPU", place=place) for place in places])).cpus


def mask(words):
    bits = int(words.replace(",", "").replace("0x", ""), 16)
    return [cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1]


def test_binding_matches_nvidia_smi(tree):
    rows = re.findall(r"^GPU\d .* (\d+-\d+) +(\d)", (CAPTURES / "nvidia-smi-topo-8xh100.txt").read_text(), re.MULTILINE)
    assert len(rows) == (CAPTURES / "nvidia-smi-8xh100.txt").read_text().count("NVIDIA H100") == 8
    numa_cpus = {int(numa): text.numbers(span) for span, numa in rows}
    assert bound(tree, numa_cpus, [int(numa) for _, numa in rows]) == [span for span, _ in rows]


@pytest.mark.parametrize("name", ["azure-ndv4", "azure-ndv5", "aws-p4d"])
def test_binding_matches_the_vendors_topology(tree, name):
    sockets = ElementTree.parse(CAPTURES / f"nccl-topo-{name}.xml").findall("cpu")
    numa_cpus = {int(socket.get("numaid")): mask(socket.get("affinity")) for socket in sockets}
    homes = [int(s.get("numaid")) for s in sockets for pci in s.iter("pci") if pci.get("class") == "0x030200"]
    assert len(homes) == 8 and bound(tree, numa_cpus, homes) == [text.ranges(numa_cpus[home]) for home in homes]


def test_efa_devices(tree):
    for pci in ElementTree.parse(CAPTURES / "nccl-topo-aws-p4d.xml").iter("pci"):
        if pci.get("class") == "0x020000":
            tree.hca(f"rdmap{pci.get('busid')[5:7]}", "Unknown", vendor=pci.get("vendor"), device=pci.get("device"))
    assert "EFA on 4 ports" in planned(tree, software=software(net_plugins=["libnccl-net.so"])).plan.summary


def test_sixteen_gpus_on_four_cores_are_not_bound(tree):
    packages = ElementTree.parse(CAPTURES / "hwloc-dgx2.xml").findall(".//object[@type='Package']")
    numa_cpus = {numa: mask(package.get("cpuset")) for numa, package in enumerate(packages)}
    homes = [n for n, p in enumerate(packages) for o in p.iter("object") if o.get("pci_type", "").startswith("0302")]
    assert bound(tree, numa_cpus, homes) == [None] * 16
