"""`Source(rows=n)`, and a source's own crop and size."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders import Cache, Crop, Encoder, Packs, Source
from loaders.errors import SettingError, StateError
from tests.helpers import assert_resumes_at_every_step, epochs, write_shapes
from tests.sets import make
from tests.shards import write_tars

WIDE, TALL, SQUARE = (40, 60), (60, 40), (50, 50)
BUCKETS = [(12, 20), (20, 12), (16, 16)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    dog = write_shapes(tmp_path_factory.mktemp("dog"), [WIDE, TALL, WIDE, TALL, WIDE], damaged={2})
    return dog, write_shapes(tmp_path_factory.mktemp("class"), [WIDE] * 9 + [SQUARE] * 4, damaged={3})


def dreambooth(folders, rows=(2, 2), **changes):
    captions = "a photo of sks dog", "a photo of a dog"
    sources = [Source(folder, caption=text, rows=count) for folder, text, count in zip(folders, captions, rows)]
    return make(sources, sum(rows), **{"buckets": BUCKETS, "crop": Crop(flip=0.5, jitter=3), **changes})


@pytest.mark.parametrize("changes", [{}, {"buckets": False}, {"shuffle": False}, {"rank": 1, "world_size": 2}])
def test_every_batch_has_its_rows_in_order(folders, changes):
    loader = dreambooth(folders, (1, 3), **changes)
    batches = [batch for _ in range(2) for batch in loader]
    assert all(batch["caption"] == ["a photo of sks dog", *["a photo of a dog"] * 3] for batch in batches)
    assert all(batch["source_index"].tolist() == [0, 1, 1, 1] and batch["valid"].all() for batch in batches)
    assert len(batches) == 2 * len(loader)
    assert loader.stats.replaced


def test_an_epoch_holds_every_sample_and_the_first_sources_about_equally(folders):
    loader = dreambooth(folders, (1, 1))
    seen = Counter(pair for batch in loader for pair in zip(batch["source_index"].tolist(), batch["key"]))
    assert len(seen) == 4 + 12
    assert set(loader.buckets) == {(12, 20), (20, 12)}
    own = [count for (source, _), count in seen.items() if not source]
    assert max(own) <= 3 * min(own)


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([2, 3]), st.booleans(), st.booleans())
def test_a_step_holds_the_same_samples_and_draws_at_any_world_size(folders, seed, world_size, buckets, drop_last):
    changes = {"seed": seed, "buckets": buckets and BUCKETS, "drop_last": drop_last}
    whole = dreambooth(folders, (world_size, 2 * world_size), **changes)
    ranks = [dreambooth(folders, (1, 2), rank=rank, world_size=world_size, **changes) for rank in range(world_size)]
    next(iter(whole))
    for rank in ranks:
        rank.load_state_dict(whole.state_dict())
    whole.load_state_dict(whole.state_dict())
    joined = [sorted(sum(step, []), key=repr) for step in zip(*[epochs(rank, 2) for rank in ranks])]
    assert joined == [sorted(step, key=repr) for step in epochs(whole, 2)]


def test_it_resumes_with_shards_and_a_cache(folders, tmp_path):
    def loader():
        cache = Cache(tmp_path / "cache", latents=Encoder(lambda batch: batch["image"], "same"), variants=2)
        return dreambooth((folders[0], tars), cache=cache)

    tars = write_tars(tmp_path / "tars", 2, 5)
    assert_resumes_at_every_step(loader(), loader, 2)
    with pytest.raises(StateError, match="rows was"):
        dreambooth(folders, (1, 3)).load_state_dict(dreambooth(folders).state_dict())


def test_what_cannot_work_is_refused(folders, poptorch):
    one, other = folders
    refused = {
        "adding up to the batch size of 4": lambda: make([Source(one, rows=1), Source(other, rows=1)]),
        "give every source its rows": lambda: make([Source(one, rows=4), other]),
        "set only one": lambda: Source(one, rows=1, weight=2),
        "packs vary them": lambda: dreambooth(folders, packs=Packs(pixels=999)),
        "the same image_size": lambda: make([Source(one, rows=2, image_size=8), Source(other, rows=2)]),
        "micro-batches": lambda: dreambooth(folders, buckets=False, device="ipu"),
        "one shape": lambda: make([Source(one, image_size=8), other], device="ipu"),
        "must be a loaders.Crop": lambda: make(Source(one, crop="random")),
    }
    for words, build in refused.items():
        with pytest.raises(SettingError, match=words):
            build()


@pytest.mark.parametrize("cache", [None, "pixels", "latents"])
def test_a_source_has_its_own_crop_and_size(folders, tmp_path, settled, cache):
    own = {"crop": Crop(stretch=True, flip=1), "image_size": (8, 12)}
    encoder = Encoder(lambda batch: {"pixels": batch["image"]}, "same") if cache == "latents" else None
    sources = [
        Source(folders[0], limit=2),
        Source(folders[0], limit=2, **own),
        Source(folders[0], limit=2, crop=own["crop"]),
    ]
    loader = make(sources, 1, cache=cache and Cache(tmp_path, latents=encoder))
    alone = [make(Source(folders[0], limit=2), 1, **changes) for changes in ({}, own, {"crop": own["crop"]})]
    expected = {
        (source, row["key"]): (row["image"], row["crop_offset"])
        for source, each in enumerate(alone)
        for (row,) in epochs(each)
    }
    for _ in range(2):
        found = {
            (row["source_index"], row["key"]): (row.get("image") or row["pixels"], row["crop_offset"])
            for (row,) in epochs(loader)
        }
        assert found == expected
    assert bool(cache) == (loader.stats.cached == 6)
