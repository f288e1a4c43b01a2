"""Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs."""

import lazy_loader

from loaders.printable import keep_log_printable as _keep_log_printable

_keep_log_printable("loaders", "loaders.cache", "loaders.sources")

# The names are in __init__.pyi. They load at first use, so that the command can take Ctrl-C while torch is imported.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _load(name)
    except AttributeError as error:
        if name not in __all__:
            raise
        # Python would take it to mean that there is no such name, and drop it with its traceback.
        raise ImportError(f"importing loaders.{name} failed: {error}") from error
