"""horovod.tensorflow"""

from ..common.basics import *
from ..common.basics import handle_average_backwards_compatibility
from ..common.exceptions import HorovodInternalError
from ..common.process_sets import *
from ..common.unsupported import refusing
from ..common.util import gpu_available
from . import elastic
from .compression import Compression
from .functions import allgather_object, broadcast_, broadcast_object, broadcast_object_fn, broadcast_variables
from .mpi_ops import *
from .optimizer import DistributedOptimizer
from .sync_batch_norm import SyncBatchNormalization
from .tape import DistributedGradientTape, PartialDistributedGradientTape

BroadcastGlobalVariablesHook = broadcast_global_variables = refusing(
    "TensorFlow 1's global variables", "Use hvd.broadcast_variables(model.variables, 0)"
)
