"""The messages between a loader and its worker processes.

Rows travel through a socket straight into the batch, so nothing is ever put in shared memory.
"""

from __future__ import annotations

import socket
import struct
from typing import Callable

import numpy as np

from loaders.fields.field import Arrays

_LENGTH = struct.Struct("<Q")


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def tensor_buffers(arrays: Arrays) -> list[memoryview]:
    """Lists travel in the message instead."""
    return [array.reshape(-1).view(np.uint8).data for array in arrays.values() if array.dtype != object]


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
