"""Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs."""

import lazy_loader

from loaders.printable import keep_log_printable as _keep_log_printable

_keep_log_printable(__name__)

# The names are in __init__.pyi. They load at first use, so that the command can take Ctrl-C while torch is imported.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
