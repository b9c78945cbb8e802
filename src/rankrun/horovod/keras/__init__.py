"""horovod.keras, which is horovod.tensorflow.keras now that there is one Keras."""

from ..tensorflow.keras import *
