"""Horovod's exceptions."""


class HorovodInternalError(RuntimeError):
    """A collective operation failed."""


class HostsUpdatedInterrupt(RuntimeError):
    """Never raised here. Scripts may name it all the same."""
