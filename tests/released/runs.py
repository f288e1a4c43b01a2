"""Runs a program, and notes what it gave in a form that every release can pickle."""

import itertools
from pathlib import PurePath

import numpy as np
import torch

SAVED_AFTER = 2  # steps
OTHER_BATCH_SIZE = 4
SET_RECORDS = "checkpoints/sets"  # where a release saved those that another machine needs
PICTURE_ENDINGS = {".jpg", ".jpeg", ".png", ".webp", ".bmp"}


def plain(value):
    """As built-in types and NumPy arrays. A tensor becomes a tuple of its dtype and its values."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, torch.Tensor):
        values = torch.zeros(value.shape) if value.is_meta else value
        return f"{value.device} {value.dtype}", values.double().numpy().copy()
    if isinstance(value, np.ndarray):
        return f"numpy {value.dtype}", value.astype(float)
    return value


def steps(loader, count):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(map(plain, itertools.islice(epochs, count)))


def layouts_and_counts(sources):
    return [(source.layout, source.samples) for source in sources]


def skipped_pictures(skipped):
    return sorted(path for path, _ in skipped if PurePath(path).suffix.lower() in PICTURE_ENDINGS)


# A loader's attribute -> what is kept of it. Notes and reasons are left out, since their wording is free.
REPORTS = {
    "sources": layouts_and_counts,
    "samples": int,
    "buckets": dict,
    "classes": dict,
    "damaged": sorted,
    "skipped": skipped_pictures,
}


def reports(loader):
    """Those that this loader has."""
    found = {name: keep(getattr(loader, name)) for name, keep in REPORTS.items() if hasattr(loader, name)}
    return plain({**found, "steps": len(loader)})


def run_loader(loader):
    """The batches of two loops, the state after SAVED_AFTER of them, and the reports at the end."""
    batches = []
    for batch in itertools.chain(loader, loader):
        batches.append(plain(batch))
        if len(batches) == SAVED_AFTER:
            state = loader.state_dict()
    return {"batches": batches, "state": state, "reports": reports(loader)}


def rest_of_epoch(loader, state, on_change="error"):
    """The batches of the first loop after loading this state."""
    loader.load_state_dict(state, on_change=on_change)
    return list(map(plain, loader))


def run_changed(change, state):
    """Goes on from a state that was saved before the change, and then from one saved after it."""
    loader = change.after()
    loader.load_state_dict(state, on_change="continue")
    run = run_loader(loader)
    resized = rest_of_epoch(change.after(batch_size=OTHER_BATCH_SIZE), run["state"], "continue")
    return {"run": run, "resized": resized}


def run_dataset(dataset):
    torch.manual_seed(0)
    return [plain(dataset[index]) for index in range(len(dataset))]
