"""What transformers' `Trainer` needs of a loader. It is imported only once a `Trainer` has called one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_callback import ExportableState, TrainerCallback

from loaders.plan.steps import Position
from loaders.resume.resumable import Resumable
from loaders.trainers.accelerated import data_parallel_ranks, drop_filler_when_gathering, rows_in_hand
from loaders.trainers.driver import Driver, TrainerRanks


class TrainerDriver(Driver):
    """A loop that transformers' `Trainer` runs, for training or for evaluation."""

    def __init__(self, trainer: Any, loader: object) -> None:
        self.accelerator = trainer.accelerator
        self.counts_steps = trainer.callback_handler.train_dataloader is loader
        self._trainer = trainer

    def attached(self) -> Driver:
        """Has the trainer save its training loader's state, and leave filler out of its metrics."""
        trainer = self._trainer
        if not any(isinstance(callback, LoaderState) for callback in trainer.callback_handler.callbacks):
            trainer.add_callback(LoaderState())
            _stored_in(trainer.state)  # Training may be under way, and its next checkpoint then looks for this.
        drop_filler_when_gathering(trainer.accelerator)
        trainer.gather_function = _Gather(trainer.accelerator, trainer.args)
        return self

    def ranks(self) -> TrainerRanks | None:
        return TrainerRanks(data_parallel_ranks(self.accelerator), peers=range(self.accelerator.num_processes))

    def loader_epoch(self, epoch: int, steps: int) -> int:
        """Returns 0 for the training loader, so that the trainer's epochs never move it.

        After a change of the data, they are not the loader's any more.
        """
        return 0 if self.counts_steps else epoch


class LoaderState(TrainerCallback, ExportableState):
    """Keeps the training loader's state in each checkpoint's trainer_state.json, under this class's name."""

    def __init__(self) -> None:
        self._loader: Resumable | None = None

    def state(self) -> dict[str, Any]:
        """Returns what the trainer saves of this callback."""
        saved = None if self._loader is None else self._loader.state_dict()
        return {"args": {}, "attributes": {"saved": saved}}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        """Notes the training loader if it is a `Loader`, and restores it if the trainer resumes."""
        stored = _stored_in(state)
        is_ours = isinstance(train_dataloader, Resumable) and not isinstance(train_dataloader, DataLoader)
        self._loader = train_dataloader if is_ours else None
        if self._loader is None or not state.global_step:
            return
        saved = stored["attributes"].get("saved")
        if saved and not args.ignore_data_skip:
            self._loader.load_state_dict(saved)
        else:
            _move_to_update(self._loader, state.global_step, args)


def _move_to_update(loader: Resumable, updates: int, args: Any) -> None:
    """Moves a loader to where so many optimizer updates lead, or with `ignore_data_skip` to the top of that epoch."""
    accumulation = args.gradient_accumulation_steps
    epoch, updates_in_epoch = divmod(updates, math.ceil(len(loader) / accumulation))
    step = 0 if args.ignore_data_skip else updates_in_epoch * accumulation
    cursor = loader._cursor
    cursor.move_to(Position(cursor.position.seed, epoch, step))


def _stored_in(state: Any) -> Any:
    """Returns the callback's part of a trainer's state, which it adds if need be."""
    return state.stateful_callbacks.setdefault(LoaderState.__name__, {"args": {}, "attributes": {}})


class _Gather:
    """Gathers an evaluation step's results from all ranks, with one item for each real row."""

    def __init__(self, accelerator: Any, args: Any) -> None:
        self._accelerator = accelerator
        self._args = args

    def __call__(self, data: Any) -> Any:
        rows = rows_in_hand(self._accelerator)
        # The trainer repeats a step's mean loss for the batch size in its own arguments, which the loader may not have.
        is_loss = isinstance(data, torch.Tensor) and data.shape == (self._args.eval_batch_size,)
        if rows and is_loss and len(data) != rows and bool((data == data[0]).all()):
            data = data[:1].repeat(rows)
        return self._accelerator.gather_for_metrics(data, self._args.eval_use_gather_object)
