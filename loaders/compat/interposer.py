"""SD-Latent-Interposer's `LatentDataset`."""

from __future__ import annotations

import logging
import os
from typing import Mapping, Sequence

import torch

from loaders.building.losses import checked_loss
from loaders.building.opening import open_source
from loaders.checks import instance
from loaders.compat.items import checked_index
from loaders.errors import DamagedContent, DatasetError, SettingError
from loaders.fields.array import ArrayFiles
from loaders.images.survey import survey_latents
from loaders.parallel.cpus import default_workers
from loaders.running.budget import ErrorBudget
from loaders.sources.catalog import Catalog
from loaders.sources.layouts.parallel import list_subfolders, read_parallel
from loaders.sources.listing import existing_folder
from loaders.sources.request import Request
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.storage.paths import is_file

__all__ = ["LatentDataset", "Shard"]

log = logging.getLogger("loaders")


class Shard:
    """The files of one sample of a `LatentDataset`. It has nothing to do with tar or Parquet shards.

    Args:
        paths: A dict of name -> file, or a list of files. Each is a `.npy` or `.safetensors` file.

    Example:
        ```python
        from loaders.compat.interposer import Shard

        shard = Shard({"v1": "latents/v1_768px/0.npy", "xl": "latents/xl_768px/0.npy"})
        assert shard.exists()
        shard.preload()
        v1, xl = shard.get_data()
        assert v1.equal(shard.load_latent("latents/v1_768px/0.npy"))
        ```
    """

    def __init__(self, paths: Mapping[str, str] | Sequence[str]) -> None:
        self.paths = paths
        named = paths.items() if isinstance(paths, Mapping) else (("latent", path) for path in paths)
        self._files = [(os.fspath(path), name) for name, path in named]
        self._store = ArrayFiles()

    def exists(self) -> bool:
        """Returns whether all of the files are there."""
        return all(is_file(path) for path, _ in self._files)

    def get_data(self) -> tuple[torch.Tensor, ...]:
        """Returns each file's tensor, in the order of `paths`, as `load_latent` gives it."""
        return tuple(self._copy(*file) for file in self._files)

    def load_latent(self, path: str | os.PathLike[str]) -> torch.Tensor:
        """Returns a copy of one file's tensor, in its stored dtype. A (1, C, H, W) tensor loses its first axis.

        Args:
            path: The file.

        Raises:
            DatasetError: The file is damaged, or holds NaN or infinity.
        """
        return self._copy(os.fspath(path), dict(self._files).get(os.fspath(path), "latent"))

    def preload(self) -> None:
        """Reads and checks all of the files now, and keeps their tensors in memory."""
        _refuse(self._store.preload(self._files, workers=0))

    def _copy(self, path: str, name: str) -> torch.Tensor:
        try:
            return self._store.get(path, name).clone()
        except DamagedContent as damage:
            raise DatasetError(str(damage)) from damage


class LatentDataset(torch.utils.data.Dataset):
    """SD-Latent-Interposer's dataset of the same pictures' latents from several models.

    An item is a tuple of (C, H, W) tensors in their stored dtype, one for each of `specs`. The `.npy` or `.safetensors`
    files in the folders are matched by name, and come in sorted order. A name that some folder lacks is reported and
    left out.

    Args:
        specs: The models' names, such as `["v1", "xl"]`. Each has a folder `<root>/<spec>_<res>px`.
        res: The resolution in the folders' names.
        root: The folder that holds them.
        preload: Whether to read and check all latents at the start, and keep them in memory.
        errors: An `ErrorBudget`, which says how many samples may lack a file.

    Raises:
        DatasetError: A folder is missing, no sample is complete, or a folder's shapes differ. A file that holds NaN or
            infinity raises it when it is read.

    Example:
        ```python
        from loaders import LatentDataset

        dataset = LatentDataset(["v1", "xl"], res=768, root="latents/")
        v1, xl = dataset[0]
        test_v1, test_xl = dataset.get_eval()
        assert test_v1.shape == (1, *v1.shape)
        ```
    """

    def __init__(
        self,
        specs: Sequence[str],
        res: int = 768,
        root: str | os.PathLike[str] = "latents",
        preload: bool = False,
        *,
        errors: ErrorBudget = ErrorBudget(),
    ) -> None:
        instance("errors", errors, ErrorBudget)
        if not isinstance(specs, (list, tuple)) or not specs:
            raise SettingError(f'specs must be a list of names, such as ["v1", "xl"], not {specs!r}')
        self.specs, self.res, self.root = specs, res, root
        folders = {spec: f"{spec}_{res}px" for spec in specs}
        request = Request(folders, reads_text=False, keep_uncaptioned=True, arrays=list(folders))
        reading = read_parallel(list_subfolders(existing_folder(root), request, recursive=False), request)
        if reading.refusal:
            raise reading.refusal
        source = Source(root, held_out=True)
        self._table = open_source(source, table=reading.table)
        self._table.columns = None
        checked_loss([source], Catalog([self._table]), [[]], (), errors)
        self._store = ArrayFiles()
        _check_headers(self._table)
        if preload:
            files = ((self._table.locate(path), spec) for spec, paths in self._table.files.items() for path in paths)
            _refuse(self._store.preload(files, default_workers()))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        row = checked_index(index, len(self))
        return self._load({spec: self._table.path(row, spec) for spec in self._table.files})

    def get_eval(self) -> tuple[torch.Tensor, ...]:
        """Returns a float32 (1, C, H, W) tensor for each spec, from the files `<root>/test_<spec>_<res>px.npy`.

        If one of them is missing, it warns and returns the first training sample instead.
        """
        paths = {spec: self._table.locate(f"test_{spec}_{self.res}px.npy") for spec in self.specs}
        missing = [path for path in paths.values() if not is_file(path)]
        if missing:
            log.warning("%s does not exist, so evaluation uses the first TRAINING sample", missing[0])
        latents = self[0] if missing else self._load(paths)
        return tuple(latent.float()[None] for latent in latents)

    def _load(self, paths: dict[str, str]) -> tuple[torch.Tensor, ...]:
        shard = Shard(paths)
        shard._store = self._store
        latents = dict(zip(paths, shard.get_data()))
        return tuple(latents[spec] for spec in self.specs)  # a spec may be listed twice


def _check_headers(table: SampleTable) -> None:
    survey = survey_latents(table, table.usable(), default_workers())
    _refuse([f"{table.locate(path)}: {reason}" for path, reason in survey.skipped])
    for paths, column in zip(table.files.values(), zip(*survey.each_shape())):
        for row, (_, *shape) in enumerate(column):
            if len(shape) != 3 or tuple(shape) != column[0][1:]:
                wanted = "(C, H, W) or (1, C, H, W)" if len(shape) != 3 else f"{column[0][1:]}, like {paths[0]}"
                raise DatasetError(f"{table.locate(paths[row])} has the shape {tuple(shape)}, not {wanted}")


def _refuse(problems: Sequence[object]) -> None:
    if problems:
        raise DatasetError(f"{problems[0]}" + (f" (and {len(problems) - 1} more files)" if len(problems) > 1 else ""))
