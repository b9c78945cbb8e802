"""What an agent learns about its node. None always means "unknown": the probe failed or ran out of time."""

from typing import NamedTuple, Optional


class Problem(NamedTuple):
    """A reason why the program cannot start on this node."""

    id: str
    message: str
    fix: str


class Address(NamedTuple):
    interface: str
    ip: str
    prefix: int
    speed: Optional[int] = None  # Mb/s
    physical: bool = False
    default_route: bool = False

    @property
    def v6(self) -> bool:
        return ":" in self.ip

    @property
    def loopback(self) -> bool:
        return self.ip.startswith("127.") or self.ip == "::1"

    @property
    def link_local(self) -> bool:
        return self.ip.startswith("fe80:")


class Cpus(NamedTuple):
    allowed: list[int]  # the affinity mask


class Gpu(NamedTuple):
    vendor: str
    name: str
    uuid: str = ""
    pci: str = ""
    migs: list[str] = []  # UUIDs of its MIG instances


class Facts(NamedTuple):
    hostname: str
    problems: list[Problem] = []
    # The variables that planning looks at, as a rank would inherit them.
    env: dict[str, str] = {}
    # Of interfaces that are up, in the kernel's order: Gloo takes an interface's first.
    addresses: Optional[list[Address]] = None
    cpus: Optional[Cpus] = None
    gpus: Optional[list[Gpu]] = None
    # Where this agent answers the route test; 0 in a job of one node.
    beacon_port: int = 0
    # Probe name to what went wrong with it.
    unknown: dict[str, str] = {}


class Route(NamedTuple):
    """One attempt to reach another node's agent at one of its addresses."""

    node: str
    address: str
    source: Optional[str] = None  # this node's end of the connection, if the right agent answered
    error: str = ""


class Survey(NamedTuple):
    """What an agent learns once the job's other nodes are known."""

    routes: list[Route] = []
    ports: list[int] = []  # free, and claimed against other rankrun jobs
    busy_ports: list[int] = []  # of those asked for by number
