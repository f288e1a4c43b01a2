"""Columns, filters, joins, caption columns, further pictures and latents, alike in every layout."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from loaders import Cache, Captions, Crop, Encoder, Picture, Source, Split
from loaders.errors import DatasetError, SettingError, StateError
from tests.helpers import LENIENT, assert_resumes_at_every_step, epochs, take, write_files
from tests.sets import LAYOUTS, Set, level, make, samples_in

COUNT = 12
EVERY_LAYOUT = [*LAYOUTS, pytest.param("dataset", marks=pytest.mark.tooling)]


@pytest.fixture(scope="module", params=EVERY_LAYOUT)
def data(request, tmp_path_factory):
    return Set(request.param, tmp_path_factory.mktemp(request.param), COUNT)


@pytest.fixture(scope="module", params=LAYOUTS)
def damaged(request, tmp_path_factory):
    return Set(request.param, tmp_path_factory.mktemp(request.param), COUNT, damaged={2, 7})


def everything(data, **changes):
    places = data.places
    images = {
        "image": Picture(places["image"]),
        "hint": Picture(places["hint"], size=8, interpolation="nearest"),
        "refs": Picture(places["refs"], aligned=False, size=16),
    }
    own = {"images": images, "masks": Picture(places["mask"], optional=True), "latents": {"emb": places["emb"]}}
    own.update(columns={"score": "score", "year": "meta.year"}, text={"long": 0.7, places["text"]: 0.3})
    return data.source(**{**own, **changes})


def assert_belongs_together(found):
    n = found["n"]
    assert (found["score"].item(), found["year"].item()) == (n / 2, 2000 + n)
    assert found["caption"].endswith(f" {n}")
    assert found["emb"].tolist() == [[n] * 3] * 2
    assert found["hint"].unique().tolist() == [level(n)]
    assert found["mask_present"].item() == bool(n % 3)
    assert found["mask"].unique().tolist() == [level(n) if n % 3 else 255]
    assert [ref[:, 0, 0].tolist() for ref in found["refs"]] == [[level(n), k, 0] for k in range(1 + n % 3)]


def test_every_layout_gives_the_same_samples(data, tmp_path):
    found, expected = (
        epochs(make(everything(each), shuffle=False, buckets=True, crop=Crop(flip=0.5)))
        for each in (data, Set("records", tmp_path, COUNT))
    )
    assert found == expected
    assert sum(map(len, found)) == COUNT


@pytest.mark.parametrize("changes", [{}, {"processes": True}, {"cache": True}, {"cache": True, "crop": Crop(jitter=4)}])
def test_every_entry_follows_its_sample_through_substitutes(damaged, tmp_path, settled, changes):
    changes = {**changes, "cache": tmp_path if "cache" in changes else None}
    loader = make(everything(damaged), buckets=True, **changes)
    found = list(samples_in(loader, 2))
    assert len(found) == 2 * COUNT
    assert {each["n"] for each in found} == set(range(COUNT)) - {2, 7}
    for each in found:
        assert_belongs_together(each)
    assert set(loader.damaged) == {"s002", "s007"}
    assert bool(loader.stats.cached) == bool(changes["cache"])


def rewrite(caption, record, rng):
    return f"{rng.randrange(1000)} {record['year']} {caption}"


@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(0, 99), st.sampled_from([1, 2, 3]), st.booleans(), st.integers(0, 2))
def test_the_promises_hold_for_every_new_setting(damaged, seed, world_size, buckets, workers):
    def loader(batch_size, **changes):
        source = everything(damaged, where={"score": (0.5, None)}, limit=10, crop=Crop(scale=(0.5, 1), flip=0.5))
        captions = Captions(function=rewrite, tag_dropout=0.2, prefix="{a|b}, c,", wildcards=True)
        return make(source, batch_size, seed=seed, buckets=buckets, captions=captions, drop_last=not buckets, **changes)

    def valid(step):
        return sorted((row for row in step if row["valid"]), key=repr)

    whole = epochs(loader(6, workers=0), 2)
    parts = [
        epochs(loader(6 // world_size, rank=n, world_size=world_size, workers=workers), 2) for n in range(world_size)
    ]
    assert [valid(sum(step, [])) for step in zip(*parts)] == list(map(valid, whole))
    first, second = loader(6), loader(6)
    take(first, 1)
    second.load_state_dict(first.state_dict())
    assert take(second, len(whole) - 1) == whole[1:]


def lengths(batch):
    return [torch.full((len(text),), float(refs[0].sum())) for text, refs in zip(batch["caption"], batch["refs"])]


def with_draws(batch):
    """What does not depend on the rest of the batch, and then a draw."""
    own = [(row["key"], row["tokens"][row["attention_mask"] > 0].tolist(), row["image"].sum().item()) for row in batch]
    results = [row["embedding"][row["embedding_mask"] > 0].tolist() for row in batch]
    return [each for each, row in zip(zip(own, results), batch) if row["valid"]], torch.rand(()).item()


@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(0, 99), st.sampled_from([2, 3]), st.sampled_from([None, 16]), st.integers(0, 2))
def test_the_promises_hold_for_padding_collating_and_whole_pictures(
    damaged, tmp_path_factory, seed, world_size, image_size, workers
):
    def loader(batch_size, **changes):
        images = {"image": Picture(damaged.places["image"]), "refs": Picture(damaged.places["refs"], aligned=False)}
        sources = [damaged.source(images=images, limit=limit, weight=1) for limit in (5, 11)]
        changes.update(image_size=image_size, dtype="float32", normalize=(0.4, 0.3), crop=Crop(flip=0.5))
        changes.update(tokenizer="clip", text_len="longest", captions=Captions(dropout=0.2), collate_fn=with_draws)
        cache = Cache(folder, embeddings=Encoder(lengths, "lengths", ["caption", "refs"]))
        return make(sources, batch_size, seed=seed, cache=cache, **changes)

    def run(loader):
        return [batch for _ in range(2) for batch in loader]

    folder = tmp_path_factory.mktemp("cache")
    whole = run(loader(6, workers=workers))
    assert run(loader(6, workers=2 - workers)) == whole
    parts = [run(loader(6 // world_size, rank=n, world_size=world_size)) for n in range(world_size)]
    assert [sorted(row for own, _ in step for row in own) for step in zip(*parts)] == [sorted(own) for own, _ in whole]
    first, second = loader(6), loader(6)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert run(second) == whole[1:]


def numbers(source, **changes):
    return sorted(each["n"] for each in samples_in(make(source, **changes)))


def test_filters_and_limits(data):
    assert numbers(data.source(where={"score": (2, 4)})) == [4, 5, 6, 7, 8]
    assert numbers(data.source(where={"meta.year": [2001, 2003, 1990], "id": "s003"})) == [3]
    assert numbers(
        data.source(where=lambda columns: (columns["score"] > 1) & (columns["meta.year"] % 2 == 0), limit=3)
    ) == [4, 6, 8]
    assert ("samples that the filters leave out: 10",) in [each[1:] for each in make(data.source(limit=2)).skipped]


@pytest.mark.parametrize(
    "changes, kind, words",
    [
        ({"where": {"score": (99, None)}}, DatasetError, "leaves none of the 12 samples .* run from 0.0 to 5.5"),
        ({"where": lambda columns: columns["score"] > 99}, DatasetError, "leaves none of the 12"),
        ({"where": {"scor": 1}}, DatasetError, "no column 'scor' .* did you mean 'score'"),
        ({"where": {"id": (1, 2)}}, DatasetError, "the column 'id' holds 's000', but where= compares it with a number"),
        ({"where": lambda columns: columns["score"]}, SettingError, "must return .* truth values, not float64"),
        ({"where": lambda columns: columns["score"] > 1 and 1}, SettingError, "it gets whole columns"),
        ({"key": "long"}, DatasetError, "the column 'long.*' has no value, so it cannot be the key"),
        ({"key": "score"}, DatasetError, "holds 0.5, but a key must be text or a whole number"),
        ({"caption": "a {colour} cat"}, DatasetError, "no column 'colour'"),
    ],
)
def test_a_bad_filter_key_or_template_is_named(data, changes, kind, words):
    with pytest.raises(kind, match=words):
        make(data.source(**changes))


def test_a_web_set_with_scores_in_another_table(data, tmp_path, caplog):
    caplog.set_level("INFO", "loaders")
    scores = "id;aesthetic\n" + "".join(f"s{n:03d};{n}.5\n" for n in range(1, COUNT + 3))
    source = data.source(
        join=write_files(tmp_path, {"scores.csv": scores}) / "scores.csv",
        where={"aesthetic": (5, None)},
        columns={"weight": "aesthetic"},
        text={"long": 0.9, data.places["text"]: 0.1},
    )
    loader = make(source, captions=Captions(function=lambda caption, record, rng: f"{record['weight']}: {caption}"))
    found = list(samples_in(loader, 40))
    assert all(each["weight"] == each["n"] + 0.5 and each["caption"].startswith(f"{each['n']}.5: ") for each in found)
    long = Counter(each["n"] for each in found if "long" in each["caption"])
    assert {each["n"] for each in found} == set(range(5, COUNT))
    assert 8 not in long
    assert 200 < sum(long.values()) < 230
    assert "1 samples have no row in" in caplog.text
    assert "3 joined rows match no sample" in caplog.text
    assert "line 13, 's012'" in caplog.text


@pytest.mark.parametrize("layout", ["folder", "table", "tars", "parquet"])
def test_a_join_needs_no_key_where_the_table_names_the_files(tmp_path, layout):
    source = Source(
        Set(layout, tmp_path, 3).path, join=[{"key": f"s00{n}", "new": f"new {n}"} for n in (2, 0, 1)], text="new"
    )
    assert next(iter(make(source, shuffle=False)))["caption"] == ["new 0", "new 1", "new 2"]


def test_a_json_list_is_joined_and_a_template_takes_all_of_a_files_lines(folder, tmp_path):
    join = write_files(tmp_path, {"x.json": '[\n{"key": "001", "by": "Ann"}\n]'}) / "x.json"
    (batch,) = make(Source(folder, join=join, caption="{txt}, by {by}"), errors=LENIENT)
    assert batch["caption"] == ["a photo 1 a picture 1 an image 1, by Ann"]


@pytest.mark.parametrize(
    "table, words",
    [
        ("id,x\ns000,1\ns001,2\ns000,3\n", "line 4: the column 'id' holds 's000', as does .* line 2"),
        ("id,x\na,1\n", "no key in .* such as 'a', belongs to a sample, such as 's000'"),
        ("name,x\ns000,1\n", "needs a column of keys, named 'id'"),
        ("id,x\ns000,1\n", "which has no joined row: the column 'x' has no value"),
    ],
)
def test_a_bad_join_is_named(data, tmp_path, table, words):
    with pytest.raises(DatasetError, match=words):
        make(data.source(join=write_files(tmp_path, {"x.csv": table}) / "x.csv", columns=["x"]))


def test_saved_state_notices_a_changed_filter_join_column_or_caption(data):
    def loader(shift=0, **changes):
        join = [{"id": f"s{n:03d}", "x": n + shift} for n in range(COUNT)]
        return make(data.source(**{"join": join, "where": {"x": (3, None)}, "columns": ["score"], **changes}))

    state = loader().state_dict()
    loader().load_state_dict(state)
    changed = {
        "filter was": {"where": {"x": (4, None)}},
        "join was": {"shift": 0.25},
        "column score was": {"columns": {"score": "x"}},
        "text was": {"caption": "{id}"},
    }
    for words, changes in changed.items():
        with pytest.raises(StateError, match=words):
            loader(**changes).load_state_dict(state)


def test_a_template_and_a_split_by_key(data):
    source = data.source(caption="{{art}} from {meta.year}")
    parts = [list(samples_in(make(source, split=Split(part, 0.4)))) for part in ("train", "validation")]
    assert all(each["caption"] == f"{{art}} from {2000 + each['n']}" for part in parts for each in part)
    held_out = Split("validation", 0.4).holds(f"s{n:03d}" for n in range(COUNT))
    assert sorted(each["n"] for each in parts[1]) == np.flatnonzero(held_out).tolist()
    assert len(parts[0]) == (~held_out).sum()


@pytest.mark.parametrize("preload", [False, True])
def test_latents_alone(data, preload):
    if data.layout == "folder":
        source = Source(data.path, latents=".", preload=preload)
    else:
        source = data.source(latents="emb.npy" if data.layout == "tars" else "emb", preload=preload)
    loader = make(source, COUNT, dtype="bfloat16", shuffle=False)
    (batch,) = loader
    assert batch["latent"].dtype == torch.bfloat16
    assert "image" not in batch
    assert batch["latent"].tolist() == [[[n] * 3] * 2 for n in range(COUNT)]
    assert_resumes_at_every_step(make(source, dtype="float32"), lambda: make(source, dtype="float32"), 1)


def test_a_hint_has_its_own_range_and_size(data):
    hint = Picture(data.places["hint"], size=(6, 10), value_range=(0, 1), interpolation="lanczos")
    source = data.source(images={"image": Picture(data.places["image"]), "hint": hint})
    for each in samples_in(make(source, dtype="float32", value_range=(-1, 1))):
        assert each["hint"].shape == (3, 6, 10)
        assert each["image"].min() < 0
        assert each["hint"].unique().tolist() == [pytest.approx(level(each["n"]) / 255)]


def test_an_unaligned_picture_is_stacked_only_if_all_have_one_shape(data):
    def other(size, **changes):
        images = {"image": Picture(data.places["image"]), "other": Picture(data.places["hint"], size, aligned=False)}
        return next(iter(make(data.source(images=images, **changes), 3, shuffle=False)))["other"]

    assert [tuple(each.shape) for each in other(32)] == [(3, 28, 36), (3, 36, 28), (3, 32, 32)]
    assert other((5, 7)).shape == (3, 3, 5, 7)
    assert other(32, where={"score": [0, 1.5]}).shape == (2, 3, 28, 36)


class Encoders:
    def __init__(self):
        self.pictures, self.captions = 0, 0

    def latents(self, batch):
        self.pictures += len(batch["image"])
        return batch["image"].clone()

    def embeddings(self, batch):
        self.captions += len(batch["caption"])
        return batch["tokens"].clone()


def test_fixed_draws_of_crops_and_tags_are_cached_and_masks_stay(data, tmp_path, settled, decodes):
    def loader(model, **changes):
        cache = Cache(
            tmp_path, latents=Encoder(model.latents, "vae"), embeddings=Encoder(model.embeddings, "text"), variants=3
        )
        images = {"image": Picture(data.places["image"]), "hint": Picture(data.places["hint"])}
        source = data.source(images=images, masks={"mask": Picture(data.places["mask"], optional=True)})
        captions = Captions(prefix="a, b, c, d,", shuffle_tags=True, dropout=0.1)
        crop = Crop(scale=(0.3, 0.9), flip=0.5)
        return make(source, cache=cache, crop=crop, captions=captions, tokenizer="simple", text_len=16, **changes)

    model = Encoders()
    cold = epochs(loader(model), 2)
    released = loader(model, seed=0)
    assert not released.prepare(release=True).left_out
    assert model.pictures <= 3 * COUNT + 10, "it also tries a made-up picture, and a few that are stored"
    before = model.pictures, model.captions, len(decodes)
    assert epochs(released, 2) == cold
    found = list(samples_in(released, 25))
    assert before == (model.pictures, model.captions, len(decodes))
    assert "image" not in found[0]
    for n, own in itertools.groupby(sorted(found, key=lambda each: each["n"]), lambda each: each["n"]):
        own = list(own)
        assert len({each["latent"].numpy().tobytes() for each in own}) == 3
        assert 2 <= len({each["caption"] for each in own} - {""}) <= 3
        for each in own:
            assert torch.equal(each["embedding"], each["tokens"])
            assert each["hint"].unique().tolist() == [level(n)]
            assert (each["mask"].unique().tolist(), each["mask_present"]) == ([level(n) if n % 3 else 255], n % 3 > 0)
