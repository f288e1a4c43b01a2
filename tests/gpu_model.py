"""A model of CUDA's streams, events and caching allocator, for machines with no GPU.

Tensors stay on the host, and hold their values at once. The model tracks only what is known to have happened before
what: each stream has a vector clock, and queued work never counts as finished until something has waited for it.
"""

import contextlib
import weakref
from collections import Counter

import torch

from loaders.images.format import PixelFormat


class Race(AssertionError):
    pass


class Stream:
    def __init__(self, gpus, index):
        self.gpus = gpus
        self.index = index
        self.clock = Counter()

    def launch(self):
        self.clock |= self.gpus.host_clock
        self.clock[self] += 1
        return self.record_event()

    def record_event(self):
        return Event(self.gpus, self.clock.copy())

    def wait_event(self, event):
        self.clock |= event.clock


class Event:
    def __init__(self, gpus, clock):
        self.gpus = gpus
        self.clock = clock

    def synchronize(self):
        self.gpus.host_clock |= self.clock

    def precedes(self, clock):
        return not self.clock - clock


class Block:
    def __init__(self, stream, nbytes):
        self.stream = stream
        self.nbytes = nbytes
        self.written = None
        self.reads = []
        self.other_streams = set()
        self.pending = []
        self.in_use = True

    def free(self):
        self.pending = [stream.record_event() for stream in self.other_streams]
        self.other_streams = set()
        self.in_use = False


class Gpus:
    def __init__(self, monkeypatch, count=4):
        self.current = 0
        self.contexts = set()
        self.host_clock = Counter()
        self.blocks = []
        self.streams = {index: Stream(self, index) for index in range(count)}
        calls = {
            "device_count": lambda: count,
            "current_device": lambda: self.current,
            "set_device": self.set_device,
            "device": self.on_device,
            "stream": self.on_stream,
            "Stream": lambda device: Stream(self, device.index),
            "current_stream": lambda device: self.streams[device.index],
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cuda, name, call)
        to = torch.Tensor.to
        empty = torch.empty
        convert = PixelFormat.from_bytes

        def moved(tensor, where, *more, **options):
            if not str(where).startswith("cuda"):
                return to(tensor, where, *more, **options)
            index = torch.device(where).index
            return self.write(tensor.clone(), self.current if index is None else index)

        def allocated(*shape, pin_memory=False, **options):
            if pin_memory:
                self.contexts.add(self.current)
            return empty(*shape, **options)

        def converted(pixels, tensor):
            if not hasattr(tensor, "block") or tensor.dtype == pixels.dtype:
                return convert(pixels, tensor)
            return self.write(convert(pixels, self.read(tensor)), tensor.block.stream.index)

        monkeypatch.setattr(torch, "empty", allocated)
        monkeypatch.setattr(torch.Tensor, "to", moved)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: tensor.block.other_streams.add(on))
        monkeypatch.setattr(PixelFormat, "from_bytes", converted)

    def set_device(self, index):
        self.current = index
        self.contexts.add(index)

    @contextlib.contextmanager
    def on_device(self, device):
        """Going back opens no context."""
        before = self.current
        self.set_device(device.index)
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def on_stream(self, stream):
        """Going back does open a context, on the device that was current."""
        device = self.current
        before = self.streams[stream.index]
        self.set_device(stream.index)
        self.streams[stream.index] = stream
        try:
            yield
        finally:
            self.streams[stream.index] = before
            self.set_device(device)

    def write(self, tensor, index):
        """Puts a tensor in a block. As in torch, a freed block serves only the stream that allocated it."""
        stream = self.streams[index]
        nbytes = tensor.numel() * tensor.element_size()
        self.contexts.add(index)
        free = (each for each in self.blocks if not each.in_use and (each.stream, each.nbytes) == (stream, nbytes))
        block = next((each for each in free if all(event.precedes(self.host_clock) for event in each.pending)), None)
        if block is None:
            self.blocks.append(block := Block(stream, nbytes))
        block.written = stream.launch()
        block.in_use = True
        if not all(read.precedes(stream.clock) for read in block.reads):
            raise Race("a block was reused while queued work still reads it")
        block.reads = []
        tensor.block = block
        weakref.finalize(tensor, block.free)
        return tensor

    def read(self, tensor):
        """Queues a kernel that reads it, on the current stream of its device."""
        read = self.streams[tensor.block.stream.index].launch()
        if not tensor.block.written.precedes(read.clock):
            raise Race("a tensor was read before its copy had finished")
        tensor.block.reads.append(read)
        return tensor

    def reserved(self):
        return sum(block.nbytes for block in self.blocks)
