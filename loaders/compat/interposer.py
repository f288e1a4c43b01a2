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
from loaders.images.survey import survey_arrays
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

_USUAL_NAME = "latent"  # of the tensor to take from a file that was given no name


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
        if isinstance(paths, Mapping):
            self._files = [(os.fspath(path), name) for name, path in paths.items()]
        else:
            self._files = [(os.fspath(path), _USUAL_NAME) for path in paths]
        self._arrays = ArrayFiles()

    def exists(self) -> bool:
        """Returns whether all of the files are there."""
        return all(is_file(path) for path, _ in self._files)

    def get_data(self) -> tuple[torch.Tensor, ...]:
        """Returns each file's tensor, in the order of `paths`, as `load_latent` gives it."""
        return tuple(_load(self._arrays, path, name) for path, name in self._files)

    def load_latent(self, path: str | os.PathLike[str]) -> torch.Tensor:
        """Returns a copy of one file's tensor, in its stored dtype. A (1, C, H, W) tensor loses its first axis.

        Args:
            path: The file.

        Raises:
            DatasetError: The file is damaged, or holds NaN or infinity.
        """
        path = os.fspath(path)
        return _load(self._arrays, path, dict(self._files).get(path, _USUAL_NAME))

    def preload(self) -> None:
        """Reads and checks all of the files now, and keeps their tensors in memory."""
        _refuse(self._arrays.preload(self._files, workers=0))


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
        self.specs = specs
        self.res = res
        self.root = root
        self._table = _open_folders(root, {spec: f"{spec}_{res}px" for spec in specs}, errors)
        _check_shapes(self._table)
        self._arrays = ArrayFiles()
        if preload:
            files = ((self._table.locate(path), spec) for spec, paths in self._table.files.items() for path in paths)
            _refuse(self._arrays.preload(files, default_workers()))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        row = checked_index(index, len(self))
        return tuple(_load(self._arrays, self._table.path(row, spec), spec) for spec in self.specs)

    def get_eval(self) -> tuple[torch.Tensor, ...]:
        """Returns a float32 (1, C, H, W) tensor for each spec, from the files `<root>/test_<spec>_<res>px.npy`.

        If one of them is missing, it warns and returns the first training sample instead.
        """
        paths = {spec: self._table.locate(f"test_{spec}_{self.res}px.npy") for spec in self.specs}
        missing = [path for path in paths.values() if not is_file(path)]
        if missing:
            log.warning("%s does not exist, so evaluation uses the first TRAINING sample", missing[0])
            latents = list(self[0])
        else:
            latents = [_load(self._arrays, paths[spec], spec) for spec in self.specs]
        return tuple(latent.float()[None] for latent in latents)


def _open_folders(root: str | os.PathLike[str], folders: dict[str, str], errors: ErrorBudget) -> SampleTable:
    """Returns a row for each name that is in all of these subfolders, and a slot for each of their specs."""
    request = Request(folders, reads_text=False, keep_uncaptioned=True, arrays=list(folders))
    reading = read_parallel(list_subfolders(existing_folder(root), request, recursive=False), request)
    if reading.refusal:
        raise reading.refusal
    source = Source(root, held_out=True)
    table = open_source(source, table=reading.table)
    table = table.without_columns()  # DataLoader's workers get a copy of the table, and need none of them.
    checked_loss([source], Catalog([table]), [[]], (), errors)
    return table


def _check_shapes(table: SampleTable) -> None:
    """Raises DatasetError unless all of each folder's latents have one shape, with three axes."""
    survey = survey_arrays(table, table.usable(), default_workers(), list(table.files), file_types={})
    _refuse([f"{table.locate(path)}: {reason}" for path, reason in survey.skipped])
    headers_by_folder = zip(*survey.each_shape())
    for paths, headers in zip(table.files.values(), headers_by_folder):
        first_shape = headers[0][1:]  # A header starts with whether the latent holds floats.
        for row, header in enumerate(headers):
            shape = header[1:]
            if len(shape) != 3:
                expected = "(C, H, W) or (1, C, H, W)"
            elif shape != first_shape:
                expected = f"{first_shape}, like {paths[0]}"
            else:
                continue
            raise DatasetError(f"{table.locate(paths[row])} has the shape {shape}, not {expected}")


def _load(arrays: ArrayFiles, path: str, name: str) -> torch.Tensor:
    """Returns a copy of a file's tensor, which is the caller's to change."""
    try:
        return arrays.get(path, name).clone()
    except DamagedContent as damage:
        raise DatasetError(str(damage)) from damage


def _refuse(problems: Sequence[object]) -> None:
    """Raises the first of these files' problems, if there are any, and counts the rest."""
    if len(problems) > 1:
        raise DatasetError(f"{problems[0]} (and {len(problems) - 1} more files)")
    if problems:
        raise DatasetError(str(problems[0]))
