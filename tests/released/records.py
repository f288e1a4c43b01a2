"""Programs from the docs of release ec51e6a whose source is records. They run in the datasets' folder."""

import importlib.util
from pathlib import Path

import numpy as np
from PIL import Image

from loaders import Source
from tests.released.sources import SHAPES, TRAIN, maker

NUMBERS = range(12)
HAS_TOOLING = importlib.util.find_spec("datasets") is not None


def path_of(n):
    return Path(f"tables/img/{n}.jpg")


def records(cell):
    """`cell` gives the image of record n."""
    return [{"image": cell(n), "caption": f"photo {n}", "id": 50 - n, "score": n / 2} for n in NUMBERS]


def as_bytes(n):
    return path_of(n).read_bytes()


def with_own_path(n):
    return {"bytes": as_bytes(n), "path": f"album/{n}.jpg"}


def with_shared_path(n):
    return {"bytes": as_bytes(n), "path": f"album/{n // 2}.jpg"}


def as_relative_path(n):
    return path_of(n).as_posix()


def as_absolute_path(n):
    return path_of(n).resolve()


def as_pil(n):
    with Image.open(path_of(n)) as image:
        return image.convert("RGB")


def as_array(n):
    return np.asarray(as_pil(n))


class Album:
    """A user's own class."""

    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, n):
        return {"photo": as_bytes(n), "words": f"photo {n}", "label": n % 3}


def arrays():
    return [{"latent": np.full((4, 2, 2), n, "f"), "caption": f"photo {n}"} for n in NUMBERS]


def joined():
    scores = [{"id": 50 - n, "aesthetic": n} for n in reversed(NUMBERS)]
    return Source(records(as_bytes), key="id", join=scores, columns=["aesthetic"], where={"aesthetic": (2, None)})


def saved():
    import datasets

    return datasets.load_from_disk("saved", keep_in_memory=True)


def filtered_and_shuffled():
    return saved().filter(lambda votes: votes % 5 > 0, input_columns="votes").shuffle(seed=0)


def frame():
    import pandas

    return pandas.DataFrame(records(as_relative_path))


# The release's keys for these rest on other records, which is no promise. Each has captions that tell its rows apart.
FREE_KEYS = {
    "records, absolute paths": lambda _: maker(records(as_absolute_path), buckets=SHAPES),
    "records, bytes that share paths": lambda _: maker(records(with_shared_path)),
}
# These need `datasets`, which brings `pandas`.
TOOLING = {
    "Dataset": lambda _: maker(filtered_and_shuffled(), buckets=SHAPES),
    "Dataset, class labels": lambda _: maker(Source(saved(), columns=["label"], caption="{text}, a {label}")),
    "Dataset, key and split": lambda _: maker(Source(filtered_and_shuffled(), key="id"), 2, split=TRAIN),
    "Dataset's folder": lambda _: maker(Source("saved", where={"kind": ["owl", "cat"]})),
    "DataFrame": lambda _: maker(Source(frame(), columns=["score"])),
}
LOADERS = {
    "records, bytes": lambda _: maker(records(as_bytes), buckets=SHAPES),
    "records, bytes with paths": lambda _: maker(records(with_own_path), split=TRAIN),
    "records, relative paths": lambda _: maker(records(as_relative_path), split=TRAIN),
    "records, absolute paths and root": lambda root: maker(Source(records(as_absolute_path), root=root / "tables")),
    "records, PIL images": lambda _: maker(records(as_pil)),
    "records, arrays": lambda _: maker(records(as_array)),
    "records, latents": lambda _: maker(Source(arrays(), latents="latent")),
    "records, own class": lambda _: maker(Source(Album(), images="photo", text="words", columns=["label"])),
    "records, key and split": lambda _: maker(Source(records(as_bytes), key="id"), 2, split=TRAIN),
    "records, join": lambda _: maker(joined()),
    **FREE_KEYS,
}
if HAS_TOOLING:
    LOADERS.update(TOOLING)
CACHED = {
    "cached records": lambda _: maker(records(as_bytes), cache="cache"),
    "cached records with paths": lambda _: maker(records(with_own_path), cache="cache"),
}
