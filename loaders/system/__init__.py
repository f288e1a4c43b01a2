"""All that differs between operating systems. `posix.py` describes each name, and `windows.py` has its twin."""

import sys

if sys.platform == "win32":
    from loaders.system.windows import *  # noqa: F403
else:
    from loaders.system.posix import *  # noqa: F403
