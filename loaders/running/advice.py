"""What to change about a bottleneck. It names only settings that this loader lacks and would take."""

from __future__ import annotations

import math
import multiprocessing
import pickle
from typing import Iterator, NamedTuple

import torch

from loaders import native
from loaders.fields.picture import Pictures
from loaders.images.format import UNIT_RANGE
from loaders.running.diagnosis import NEGLIGIBLE, Diagnosis, usable_cpus
from loaders.running.feed import Feed

_NOTABLE = 0.25  # of the work
_HEADROOM = 1.25
_MOST_READING_THREADS, _READING_PROCESSES_PER_CPU = 64, 4


class Spelling(NamedTuple):
    """How one interface names the settings."""

    workers: str
    processes: str
    cache: str
    budget: str
    prepare: str
    uint8: str
    batch_size: str


LOADER = Spelling(
    "workers={}",
    "processes=True",
    'cache="DIR"',
    "Cache(budget=...)",
    "loader.prepare()",
    'dtype="uint8"',
    "batch_size",
)
GET_DATA = LOADER._replace(
    workers="dataloader_workers={}", processes="worker_processes=True", budget="cache_budget", uint8="byteio=True"
)


class Adviser:
    def __init__(self, found: Diagnosis, feed: Feed, spelling: Spelling) -> None:
        self._found, self._feed, self._say = found, feed, spelling
        self._fields = feed.builder.fields
        self._has_processes = bool(feed.processes and feed.workers)

    def changes(self) -> list[str]:
        """The most useful first. There are none if the data keeps up."""
        remedies = {
            None: (),
            "storage": (self._readers, self._cache, self._nearer_storage),
            "gil": (self._processes, self._cache, self._less_python),
            "decoding": (self._workers, self._cache, self._kernel, self._bytes, self._cpus),
            "transform": (self._workers, self._cheaper_transform, self._cpus),
            "tokenizing": (self._workers, self._cheaper_tokens, self._cpus),
            "copying": (self._workers, self._bytes, self._cache, self._cpus),
            "encoders": (self._fuller_cache,),
            "handover": (self._bytes, self._larger_batches),
            "contention": (self._cache, self._processes, self._bytes, self._fewer_workers),
        }
        return [change for remedy in remedies[self._found.bottleneck] for change in remedy()]

    def _wanted_workers(self, most: int) -> int:
        """As many as would do a step's loading within a step."""
        found = self._found
        needed = _HEADROOM * found.totals["busy"] / max(found.seconds - found.waited, 1e-9)
        return min(most, max(math.ceil(needed), self._feed.workers + 1))

    def _workers(self) -> Iterator[str]:
        cpus, workers = self._found.cpus, self._feed.workers
        if (wanted := self._wanted_workers(usable_cpus(processes=self._feed.processes))) > workers:
            now = f"uses {workers}" if workers else "loads only while the training loop stands still"
            yield f"{self._say.workers.format(wanted)}: this rank has {_cpus(cpus)}, and {now}"

    def _readers(self) -> Iterator[str]:
        if self._reads_ahead and self._feed.workers:  # Their requests have threads of their own.
            return
        most = _READING_PROCESSES_PER_CPU * self._found.cpus if self._feed.processes else _MOST_READING_THREADS
        if (wanted := self._wanted_workers(most)) > self._feed.workers:
            yield f"{self._say.workers.format(wanted)}: more reads are then under way at once, and they need no CPU"

    @property
    def _reads_ahead(self) -> bool:
        return any(table.reader.fetcher for table in self._feed.builder.catalog.tables)

    def _nearer_storage(self) -> Iterator[str]:
        shares = self._found.stage_shares
        if shares["cache"] > shares["read"]:
            yield "a local SSD for the cache's folder, and for loose files too, since each is checked for changes"
        else:
            yield f"a copy of the {'shards' if self._reads_ahead else 'dataset'} on a local SSD"

    def _cache(self) -> Iterator[str]:
        found = self._found
        if found.share_of("decoding") + found.stage_shares["read"] < _NOTABLE:
            return
        if any(False for field in self._fields):
            if found.totals["cached"] < 0.9 * found.totals["samples"]:
                yield from self._fuller_cache()
        elif self._pictures and not self._pictures.first.transform:
            setting = "Cache(pixels=True)" if any(False for field in self._fields) else self._say.cache
            yield f"{setting}: each picture is then read and decoded only once, so later epochs are faster"

    @property
    def _pictures(self) -> Pictures | None:
        """Those that no cache holds."""
        return next((field for field in self._fields if isinstance(field, Pictures) and field.pixel_formats), None)

    def _fuller_cache(self) -> Iterator[str]:
        totals = self._found.totals
        misses = totals["samples"] - totals["cached"] if any(False for each in self._fields) else 0
        if totals["kept"] > misses / 2:
            yield f"{self._say.prepare} before training: the cache was still being filled, which happens only once"
        else:
            yield f"a larger {self._say.budget}, or a larger disk: the cache had no room for what was missing"

    def _processes(self) -> Iterator[str]:
        if self._has_processes or not self._feed.workers or multiprocessing.current_process().daemon:
            return
        if self._found.cpus > 1 and (self._found.bottleneck == "gil" or self._found.gil_share > _NOTABLE):
            first = "" if self._can_be_sent() else "a transform and tokenizer that can be pickled, and then "
            yield f"{first}{self._say.processes}: each worker then has a GIL of its own"

    def _can_be_sent(self) -> bool:
        """To a worker process, which needs nothing sent if it is forked."""
        if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) != "fork":
            try:
                pickle.dumps(self._fields)
            except Exception:  # A user's object can raise anything.
                return False
        return True

    def _less_python(self) -> Iterator[str]:
        found, shares = self._found, self._found.stage_shares
        in_workers = found.totals["computing"]
        seconds = {
            "the training step": found.totals["process"] - in_workers,
            "the transform or caption function": shares["transform"] * in_workers,
            "the tokenizer": shares["tokenize"] * in_workers,
            "reading each sample": shares["read"] * in_workers,
        }
        yield f"less Python in {max(seconds, key=seconds.__getitem__)}"

    def _cheaper_tokens(self) -> Iterator[str]:
        yield "a quicker tokenizer, such as the fast kind from Hugging Face: it runs for every sample in every epoch"

    def _cheaper_transform(self) -> Iterator[str]:
        if self._pictures and self._pictures.first.transform:
            yield "a quicker transform, or crop=Crop(...) if it only crops and flips: it gets each picture at full size"
        else:
            yield "a quicker Captions(function=...): it runs for every sample in every epoch"

    def _kernel(self) -> Iterator[str]:
        if native.advice:
            yield native.advice

    def _bytes(self) -> Iterator[str]:
        formats, shares = self._feed.builder.pixel_formats.values(), self._found.stage_shares
        found = self._found
        # They are copied from a worker process, or to a device that takes them as they are.
        is_sent = self._has_processes and found.bottleneck == "handover"
        is_sent |= found.totals["waiting"] - found.waited > _NOTABLE * found.seconds
        if (
            (is_sent or shares["write"] + shares["cache"] + shares["generate"] > _NOTABLE)
            and any(pixels.dtype != torch.uint8 for pixels in formats)
            and not (self._feed.traits.converts_on_device or (self._pictures and self._pictures.first.transform))
        ):
            is_plain = all(pixels.value_range == UNIT_RANGE for pixels in formats)
            setting = self._say.uint8 + " and no value_range" * (not is_plain)
            yield f"{setting}: floats are up to four times the bytes, and the training step can convert them"

    def _larger_batches(self) -> Iterator[str]:
        yield f"a larger {self._say.batch_size}: handing a batch over costs about the same at any size"

    def _cpus(self) -> Iterator[str]:
        found = self._found
        if found.core_share > 0.5 and found.used_cores < found.cpus / 2:
            yield "fewer other programs on this machine: the workers spent most of their time waiting for a core"
        if (needed := found.totals["computing"] / max(found.seconds - found.waited, 1e-9)) > found.cpus:
            about = f"about {math.ceil(needed)}" if needed < 100 * found.cpus else "far more"
            yield f"more CPUs: keeping up with these steps takes {about}, and this rank has {found.cpus}"
        elif self._feed.workers >= found.cpus:
            yield f"more CPUs: this rank has {found.cpus}, which the workers share with the training step"

    def _fewer_workers(self) -> Iterator[str]:
        found = self._found
        enough = max(1, math.ceil(2 * found.totals["computing"] / found.seconds))
        if enough < self._feed.workers and found.waiting_share < NEGLIGIBLE:
            yield f"{self._say.workers.format(enough)}: so few would keep up, and leave more cores to the step"
        yield f"more CPUs: this rank has {found.cpus}, which the workers share with the training step"


def _cpus(count: int) -> str:
    return f"{count} CPU{'s' * (count > 1)}"
