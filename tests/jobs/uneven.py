"""A loader and a step for the command under torchrun. Left to themselves, the ranks would plan different turns."""

import torch.distributed

from loaders import GeneratedData, Loader
from loaders.diagnostics import comparison


def make():
    torch.distributed.init_process_group("gloo")
    comparison._DEFAULT_SECONDS = 0
    comparison._SHORTEST_TURN = 2 + 3 * torch.distributed.get_rank()
    return Loader(GeneratedData(), 2, image_size=8)


def step(batch):
    torch.distributed.all_reduce(torch.ones(1))
