"""Makes a loader behave under accelerate as a prepared DataLoader does. It is imported only for an `Accelerator`."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Iterator

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply

from loaders.errors import SettingError
from loaders.resume.cursor import Cursor
from loaders.running.batch import Batch
from loaders.running.ranks import Ranks

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_IS_PROVISIONAL = "_loaders_micro_batch_is_provisional"  # an attribute that is set on the DeepSpeed plugin


def data_parallel_ranks(accelerator: Accelerator) -> Ranks:
    """Returns this process's ranks among those that share the data.

    Processes that share a model are neighbours in accelerate's mesh, and count as one rank.
    """
    config = getattr(accelerator, "parallelism_config", None)
    if getattr(config, "sp_size", 1) > 1 or accelerator.distributed_type == "MEGATRON_LM":
        raise SettingError(
            "under sequence parallelism or Megatron-LM, accelerate does not say which ranks share a batch; "
            "pass the data-parallel process group as group="
        )
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise SettingError("a Loader's batch_size is for one rank, so the Accelerator must not set split_batches")
    per_model = getattr(config, "tp_size", 1) * getattr(config, "cp_size", 1)
    if deepspeed := getattr(accelerator.state, "deepspeed_plugin", None):
        per_model = max(1, deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1))
    return Ranks(accelerator.process_index // per_model, accelerator.num_processes // per_model)


def drop_filler_when_gathering(accelerator: Accelerator) -> None:
    """Replaces the accelerator's `gather_for_metrics` with one that leaves out a loader's filler.

    accelerate can only cut the tail off an epoch's last step. Filler is in each bucket's last, and on any rank.
    """
    accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)


def tell_deepspeed(accelerator: Accelerator, batch_size: int, is_for_training: bool) -> None:
    """Fills in DeepSpeed's "auto" micro-batch, which accelerate reads only from a DataLoader.

    A validation loader's stands only until a training loader is built.
    """
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if plugin is None:
        return
    size = plugin.deepspeed_config.get(_MICRO_BATCH)
    if size == "auto" or (is_for_training and getattr(plugin, _IS_PROVISIONAL, False)):
        plugin.deepspeed_config[_MICRO_BATCH] = batch_size
        setattr(plugin, _IS_PROVISIONAL, not is_for_training)


def rows_in_hand(accelerator: Accelerator) -> int:
    """Returns the number of rows in the batch that the trainer holds, or 0 if that is no loader's of ours."""
    current = accelerator.gradient_state.active_dataloader
    return len(current.valid) if isinstance(current, _Pass) else 0


def shown_to_accelerate(batches: Iterator[Batch], cursor: Cursor) -> Iterator[Batch]:
    """Yields the batches as accelerate's active loader, whose last batch syncs the gradients."""
    current = _Pass()
    current.begin()
    try:
        for batch in batches:
            current.end_of_dataloader = cursor.position.step == 0
            current.valid = batch.tensors["valid"]
            yield batch
    finally:
        current.end()


class _Pass(DataLoaderStateMixin):
    """One loop over a loader, in the form that accelerate keeps for its active loader."""

    valid: torch.Tensor  # of the batch that the trainer holds

    def __init__(self) -> None:
        self.gradient_state = GradientState()

    def reset(self) -> None:
        self.end_of_dataloader = False
        self.remainder = 0  # accelerate itself is to cut nothing off.


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gathers as accelerate does, and then drops the filler rows.

    Data that does not have one item for each row, such as a mean loss, is left whole.
    """
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    current = accelerator.gradient_state.active_dataloader
    if not isinstance(current, _Pass):
        return gathered
    valid = gather_object(current.valid.tolist())
    if all(valid):
        return gathered

    def without_filler(rows: torch.Tensor) -> torch.Tensor:
        return rows[torch.tensor(valid)] if len(rows) == len(valid) else rows

    if use_gather_object or not _holds_only_tensors(input_data):  # accelerate has then gathered a list of objects.
        return list(itertools.compress(gathered, valid)) if len(gathered) == len(valid) else gathered
    return recursively_apply(without_filler, gathered)


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(torch.Tensor.dim, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
