"""All that differs between operating systems. `posix.py` describes each name, and `windows.py` has its twin."""

import sys

if sys.platform == "win32":
    from loaders.system import windows as _own
else:
    from loaders.system import posix as _own

ROOTS, IGNORES_CASE, NAME_ENCODING = _own.ROOTS, _own.IGNORES_CASE, _own.NAME_ENCODING
slashed, user_cache, private_folder = _own.slashed, _own.user_cache, _own.private_folder

BINARY, pread, pread_into, pwrite = _own.BINARY, _own.pread, _own.pread_into, _own.pwrite
change_time, replace, lock, unlock = _own.change_time, _own.replace, _own.lock, _own.unlock

FORKS_SAFELY, after_fork, usable_cpus = _own.FORKS_SAFELY, _own.after_fork, _own.usable_cpus
is_closed_pipe, socket_pair, receive_into = _own.is_closed_pipe, _own.socket_pair, _own.receive_into
