"""The messages between a loader and its worker processes.

Rows travel through a socket straight into the batch, so nothing is ever put in shared memory.
"""

from __future__ import annotations

import socket
import struct
from typing import Callable

from loaders.engine.batch import Batch
from loaders.tensors import byte_rows

_LENGTH = struct.Struct("<Q")


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def row_buffers(batch: Batch, rows: range) -> list[memoryview]:
    return [byte_rows(tensor)[rows.start : rows.stop].data.cast("B") for tensor in batch.tensors.values()]


def receive(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool] = lambda: True) -> bytearray:
    """Fills `buffers`, and returns the message that follows them."""
    length = bytearray(_LENGTH.size)
    _read_into(lane, [*buffers, memoryview(length)], is_alive)
    message = bytearray(*_LENGTH.unpack(length))
    _read_into(lane, [memoryview(message)], is_alive)
    return message


def _read_into(lane: socket.socket, buffers: list[memoryview], is_alive: Callable[[], bool]) -> None:
    while buffers:
        try:
            count = lane.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
        except BlockingIOError:
            if is_alive():
                continue
            count = 0  # a child of the dead worker holds its end open
        if not count:
            raise EOFError
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        buffers[:1] = [buffer[count:] for buffer in buffers[:1]]
