"""The options that may differ between nodes. A node that joins by itself sends its own to the controller."""

from typing import NamedTuple, Optional


class Variable(NamedTuple):
    value: str
    source: str  # "flag" or "config"


class NodeOptions(NamedTuple):
    per_node: Optional[str] = None  # a count, "gpu", "cpu" or "auto"
    network: list[str] = []  # interfaces, subnets or addresses
    master_addr: Optional[str] = None
    master_port: Optional[int] = None
    role: str = "default"
    virtual_local_rank: bool = False
    env: dict[str, Variable] = {}  # from -x
    # Where each option that was given came from: "flag", "environment" or "config".
    sources: dict[str, str] = {}
