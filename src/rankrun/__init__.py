"""rankrun starts distributed training jobs. Its interface is the command line; every module is internal."""

__version__ = "0.1.0"
