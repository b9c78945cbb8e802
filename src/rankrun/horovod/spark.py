"""Not provided."""

from .common.unsupported import NotSupported

raise NotSupported("Horovod for Spark")
