"""Trains on the host, under a compiled model's rules: one shape, micro-batches, and weights that live apart."""

import copy
import types

import torch

optim = types.SimpleNamespace(AdamW=torch.optim.AdamW)


class trainingModel:
    def __init__(self, model, options, optimizer):
        self._host = model
        self._shapes = None
        self._model, self._optimizer = copy.deepcopy((model, optimizer))
        self._micro_batches = options.replication_factor * options.Training.gradient_accumulation

    def compile(self, *inputs):
        self._shapes = [(each.shape, each.dtype) for each in inputs]

    def __call__(self, *inputs):
        assert [(each.shape, each.dtype) for each in inputs] == self._shapes, "the model was compiled for other inputs"
        micro_batches = zip(*[each.unflatten(0, (self._micro_batches, -1)) for each in inputs])
        losses = torch.stack([self._model(*micro_batch) for micro_batch in micro_batches])
        self._optimizer.zero_grad()
        losses.mean().backward()
        self._optimizer.step()
        return losses.detach()

    def copyWeightsToHost(self):
        self._host.load_state_dict(self._model.state_dict())
