"""One case through every route gives the same batches: any workers, ranks and cache, stopped and resumed anywhere."""

import json
import logging

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loaders import Cache, Captions, Crop, Encoder, Loader, Picture
from tests.helpers import rows
from tests.sets import LAYOUTS, Set

GLOBAL_BATCH = 6
CROPS = [Crop(), Crop(flip=0.5), Crop(stretch=True, flip=0.3), Crop(scale=(0.4, 1), flip=0.5), Crop(random=True)]
CAPTIONS = [Captions(), Captions(dropout=0.3), Captions(prefix="a, b, c,", shuffle_tags=True)]
WORKERS = [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}]

cases = st.fixed_dictionaries(
    {
        "crop": st.sampled_from(CROPS),
        "captions": st.sampled_from(CAPTIONS),
        "buckets": st.sampled_from([False, [(12, 16), (16, 12)]]),
        "dtype": st.sampled_from(["uint8", "float32", "bfloat16"]),
        "seed": st.integers(0, 99),
    }
)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return {
        (layout, bool(damaged)): Set(layout, tmp_path_factory.mktemp(layout), 14, damaged)
        for layout in LAYOUTS
        for damaged in ((), {2, 7})
    }


def source_of(data):
    places = data.places
    images = {
        "image": Picture(places["image"]),
        "hint": Picture(places["hint"], size=8),
        "refs": Picture(places["refs"], aligned=False, size=16),
    }
    return data.source(images=images, masks=Picture(places["mask"], optional=True), columns=["score"])


def cache_of(kind, folder, **more):
    encoders = {
        "latents": Encoder(lambda batch: batch["image"], "the image", ["image"]),
        "embeddings": Encoder(lambda batch: batch["tokens"], "the tokens"),
    }
    chosen = {name: encoder for name, encoder in encoders.items() if kind in (name, "both")}
    return Cache(folder, **chosen, variants=3 if chosen else None, **more)


def decoded(batch):
    """Its valid rows, with the stand-in encoders' results put back as their inputs."""
    if "latent" in batch:
        batch["image"] = batch.pop("latent")
    if "embedding" in batch:
        assert torch.equal(batch.pop("embedding"), batch["tokens"])
    return [row for row in rows(batch) if row["valid"]]


def run(make, route, count, state=None):
    """Returns `count` steps with all ranks' rows joined, and the state after them."""
    world_size, workers = route
    loaders = [make(GLOBAL_BATCH // world_size, rank=n, world_size=world_size, **workers) for n in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(state))
    streams = [loader.forever() for loader in loaders]
    steps = [[row for stream in streams for row in decoded(next(stream))] for _ in range(count)]
    (state,) = {json.dumps(loader.state_dict(), sort_keys=True) for loader in loaders}
    return steps, state


routes = st.tuples(st.sampled_from([1, 2, 3]), st.sampled_from(WORKERS))


@pytest.mark.parametrize("kind", ["none", "pixels", "latents", "embeddings", "both"])
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(case=cases, layout=st.sampled_from(LAYOUTS), is_damaged=st.booleans(), stop=st.integers(1, 6), path=st.data())
def test_every_route_gives_the_same_batches(
    sets, tmp_path_factory, settled, caplog, kind, case, layout, is_damaged, stop, path
):
    def maker(cache):
        source = source_of(sets[layout, is_damaged])
        usual = {"image_size": 16, "tokenizer": "simple", "text_len": 16, "cache": cache, **case}
        return lambda batch_size, **route: Loader(source, batch_size, **usual, **route)

    caplog.clear()
    folder = tmp_path_factory.mktemp("cache")
    make = maker(None if kind == "none" else cache_of(kind, folder))
    first, state = run(make, path.draw(routes), stop)
    rest, _ = run(make, path.draw(routes), 7 - stop, state)
    warm, _ = run(make, path.draw(routes), 7)
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert is_damaged or not warnings

    # A crop from a copy is resized twice, and variants allow only so many draws. The reference stores nothing.
    changes_draws = case["crop"].varies or (case["captions"].varies and kind in ("embeddings", "both"))
    reference = cache_of(kind, folder / "unused", budget=0) if changes_draws and kind != "none" else None
    expected, _ = run(maker(reference), (1, WORKERS[0]), 7)
    assert first + rest == expected
    assert warm == expected
