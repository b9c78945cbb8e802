"""Not provided."""

from ..common.unsupported import no_elastic

__getattr__ = no_elastic
