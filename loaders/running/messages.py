"""Messages between a loader and its worker processes, over sockets. Large arrays are never copied into a pickle."""

from __future__ import annotations

import io
import pickle
import socket
import struct
from typing import Any, Callable

import numpy as np
import torch

from loaders import system
from loaders.fields.rows import Arrays
from loaders.memory import as_bytes

IsAlive = Callable[[], bool]  # whether the process at the other end still runs. It is asked after each timeout.

_LENGTH = struct.Struct("<Q")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # A closed socket then raises an error, and not SIGPIPE.
_SMALLEST_SENT_APART = 1 << 16  # bytes


def send(channel: socket.socket, message: bytes, is_alive: IsAlive = lambda: True) -> None:
    """Sends a message after its length. Raises EOFError if the other process has died."""
    unsent = memoryview(_LENGTH.pack(len(message)) + message)
    while unsent:
        try:
            count = channel.send(unsent, _NO_SIGNAL)
            unsent = unsent[count:]
        except socket.timeout:
            if not is_alive():
                raise EOFError from None


def receive(channel: socket.socket, buffers: list[memoryview], is_alive: IsAlive = lambda: True) -> bytearray:
    """Fills `buffers`, and returns the message that follows them."""
    length = bytearray(_LENGTH.size)
    _read_into(channel, [*buffers, memoryview(length)], is_alive)
    message = bytearray(*_LENGTH.unpack(length))
    _read_into(channel, [memoryview(message)], is_alive)
    return message


class Reply:
    """A worker's answer to a task: a value that is pickled at once, with its large arrays kept apart."""

    def __init__(self, value: Any) -> None:
        self._apart: list[memoryview] = []
        out = io.BytesIO()
        _TensorPickler(out, protocol=5, buffer_callback=self._keep_apart).dump(value)
        self._pickled = out.getvalue()

    def send(self, channel: socket.socket, arrays: Arrays) -> None:
        """Sends the task's tensors, the value, and then the value's large arrays."""
        for buffer in _tensor_buffers(arrays):
            channel.sendall(buffer)
        lengths = list(map(len, self._apart))
        send(channel, pickle.dumps((self._pickled, lengths)))
        for buffer in self._apart:
            channel.sendall(buffer)

    @staticmethod
    def receive(channel: socket.socket, arrays: Arrays, is_alive: IsAlive) -> Any:
        """Fills the task's tensors, and returns the value."""
        pickled, lengths = pickle.loads(receive(channel, _tensor_buffers(arrays), is_alive))
        apart = [np.empty(length, np.uint8).data for length in lengths]
        for buffer in apart:
            _read_into(channel, [buffer], is_alive)
        return pickle.loads(pickled, buffers=apart)

    def _keep_apart(self, buffer: pickle.PickleBuffer) -> bool:
        """Keeps a large buffer out of the pickle. As pickle asks, it returns True for one that is to go in."""
        is_small = buffer.raw().nbytes < _SMALLEST_SENT_APART
        if not is_small:
            self._apart.append(buffer.raw())
        return is_small


class _TensorPickler(pickle.Pickler):
    """Pickles plain host tensors as arrays. torch's own way would copy a tensor's whole storage, twice."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and value.device.type == "cpu"
        if not is_plain or value.requires_grad or value.is_quantized or not value.numel():
            return NotImplemented
        return _tensor_of, (as_bytes(value), value.dtype, tuple(value.shape))


def _tensor_of(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _tensor_buffers(arrays: Arrays) -> list[memoryview]:
    """Returns the memory of the entries that are tensors. Lists travel in the message instead."""
    return [array.reshape(-1).view(np.uint8).data for array in arrays.values() if array.dtype != object]


def _read_into(channel: socket.socket, buffers: list[memoryview], is_alive: IsAlive) -> None:
    """Fills the buffers in turn, and empties the list. Raises EOFError if the other process is gone."""
    while buffers:
        try:
            count = system.receive_into(channel, buffers)
        except (BlockingIOError, socket.timeout):
            if is_alive():
                continue
            count = 0  # A child of the dead worker holds its end open.
        if not count:
            raise EOFError
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if buffers:
            buffers[0] = buffers[0][count:]
