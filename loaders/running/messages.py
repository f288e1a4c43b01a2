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

IsAlive = Callable[[], bool]

_LENGTH = struct.Struct("<Q")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_SMALLEST_SENT_APART = 1 << 16  # bytes


def send(lane: socket.socket, message: bytes, is_alive: IsAlive = lambda: True) -> None:
    rest = memoryview(_LENGTH.pack(len(message)) + message)
    while rest:
        try:
            rest = rest[lane.send(rest, _NO_SIGNAL) :]
        except socket.timeout:
            if not is_alive():
                raise EOFError from None


def receive(lane: socket.socket, buffers: list[memoryview], is_alive: IsAlive = lambda: True) -> bytearray:
    """Fills `buffers`, and returns the message that follows them."""
    length = bytearray(_LENGTH.size)
    _read_into(lane, [*buffers, memoryview(length)], is_alive)
    message = bytearray(*_LENGTH.unpack(length))
    _read_into(lane, [memoryview(message)], is_alive)
    return message


class Reply:
    """A worker's answer to a task: a value that is pickled at once, with its large arrays kept apart."""

    def __init__(self, value: Any) -> None:
        self._apart: list[memoryview] = []
        out = io.BytesIO()
        _TensorPickler(out, protocol=5, buffer_callback=self._keep_apart).dump(value)
        self._pickled = out.getvalue()

    def send(self, lane: socket.socket, arrays: Arrays) -> None:
        """Sends the task's tensors, the value, and then the value's large arrays."""
        for buffer in _tensor_buffers(arrays):
            lane.sendall(buffer)
        send(lane, pickle.dumps((self._pickled, list(map(len, self._apart)))))
        for buffer in self._apart:
            lane.sendall(buffer)

    @staticmethod
    def receive(lane: socket.socket, arrays: Arrays, is_alive: IsAlive) -> Any:
        """Fills the task's tensors, and returns the value."""
        pickled, lengths = pickle.loads(receive(lane, _tensor_buffers(arrays), is_alive))
        apart = [np.empty(length, np.uint8).data for length in lengths]
        for buffer in apart:
            _read_into(lane, [buffer], is_alive)
        return pickle.loads(pickled, buffers=apart)

    def _keep_apart(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns whether the buffer goes into the pickle after all."""
        is_small = buffer.raw().nbytes < _SMALLEST_SENT_APART
        if not is_small:
            self._apart.append(buffer.raw())
        return is_small


class _TensorPickler(pickle.Pickler):
    """torch's own way would copy a tensor's whole storage, twice."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and value.device.type == "cpu"
        if not is_plain or value.requires_grad or value.is_quantized or not value.numel():
            return NotImplemented
        return _tensor_of, (as_bytes(value), value.dtype, tuple(value.shape))


def _tensor_of(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _tensor_buffers(arrays: Arrays) -> list[memoryview]:
    """Lists travel in the message instead."""
    return [array.reshape(-1).view(np.uint8).data for array in arrays.values() if array.dtype != object]


def _read_into(lane: socket.socket, buffers: list[memoryview], is_alive: IsAlive) -> None:
    while buffers:
        try:
            count = system.receive_into(lane, buffers)
        except (BlockingIOError, socket.timeout):
            if is_alive():
                continue
            count = 0  # a child of the dead worker holds its end open
        if not count:
            raise EOFError
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        buffers[:1] = [buffer[count:] for buffer in buffers[:1]]
