"""Encoders that see a caption together with pictures or columns, as an edit model's text encoder does."""

import traceback

import pytest
import torch

from loaders import Cache, Captions, Crop, Encoder, Picture, Source
from loaders.errors import CacheError, SampleError, SettingError
from tests.helpers import encoded, epochs, json_lines, picture, write_files
from tests.sets import LAYOUTS, Set, make
from tests.shards import tar_bytes


@pytest.fixture(scope="module", params=LAYOUTS)
def data(request, tmp_path_factory):
    return Set(request.param, tmp_path_factory.mktemp(request.param), 9, damaged={4})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return Set("table", tmp_path_factory.mktemp("table"), 9)


def edits(data, **changes):
    """Returns a source with an image, a list of references, two kinds of caption and a column."""
    places = data.places
    images = {"image": Picture(places["image"]), "refs": Picture(places["refs"], aligned=False, size=16)}
    return data.source(**{"images": images, "columns": ["score"], "text": {"long": 1, places["text"]: 1}, **changes})


def summary(batch, row):
    """Returns numbers that show all that an encoder was given of a row, with each picture's flip."""
    numbers = []
    pictures = []
    if "caption" in batch:
        numbers += [float(ord(letter)) for letter in batch["caption"][row]]
    if "score" in batch:
        numbers.append(float(batch["score"][row]))
    if "image" in batch:
        pictures.append(batch["image"][row])
    if "refs" in batch:
        pictures += batch["refs"][row]
    for planes in pictures:
        numbers += [float(planes[..., 0].float().sum()), planes.shape[-1]]
    return torch.tensor(numbers)


class Reader:
    """An encoder that returns each row's summary."""

    def __init__(self, *inputs):
        self.inputs = list(inputs)

    def __call__(self, batch):
        assert sorted(batch) == sorted(self.inputs)
        count = len(batch[self.inputs[0]])
        return [summary(batch, row) for row in range(count)]

    def cache(self, folder, **settings):
        return Cache(folder, embeddings=Encoder(self, "reader", self.inputs), **settings)

    def assert_read(self, batch):
        given = {name: batch[name] for name in self.inputs}
        for row, (found, mask) in enumerate(zip(batch["embedding"], batch["embedding_mask"])):
            assert found[mask.bool()].equal(summary(given, row))


@pytest.mark.parametrize("inputs", [("caption", "image"), ("caption", "refs", "score"), ("caption", "score")])
def test_prepare_stores_all_that_any_epoch_needs(data, tmp_path, settled, inputs):
    reader = Reader(*inputs)
    loader = make(
        edits(data), buckets=True, crop=Crop(flip=0.5), captions=Captions(dropout=0.3), cache=reader.cache(tmp_path)
    )
    assert loader.prepare(release=True).made > 18
    for _ in range(5):
        for batch in loader:
            reader.assert_read(batch)
    assert list(loader.damaged) == ["s004"]
    assert loader.stats.kept == 0


@pytest.mark.parametrize("settings", [{"processes": True}, {"workers": 0}])
def test_training_encodes_what_is_missing_and_only_that(table, tmp_path, settled, settings):
    reader = Reader("caption", "image", "refs")
    source = edits(table, text="text")
    first = epochs(make(source, cache=reader.cache(tmp_path), **settings))
    loader = make(source, cache=reader.cache(tmp_path), **settings)
    assert epochs(loader) == first
    assert loader.stats.kept == 0
    assert loader.stats.cached == 9
    for batch in loader:
        reader.assert_read(batch)


def test_a_result_follows_just_its_own_inputs(tmp_path, settled):
    def write(caption="a", target=0, source=0):
        record = {"target": "t.png", "source": "s.png", "caption": caption}
        files = {"t.png": encoded(picture(16, 16, target), "PNG"), "s.png": encoded(picture(16, 16, source), "PNG")}
        return write_files(tmp_path / "set", {**files, "set.jsonl": json_lines(record)}) / "set.jsonl"

    def made(**changes):
        encoder = Encoder(lambda batch: batch["source"][:, 0, 0], "look", ["caption", "source"])
        cache = Cache(tmp_path / "cache", embeddings=encoder, pixels=False)
        loader = make(Source(write(**changes), images=["target", Picture("source", aligned=False)]), cache=cache)
        count = loader.prepare().made
        (batch,) = loader
        assert batch["embedding"].equal(batch["source"][:, 0, 0])
        return count

    assert [made(), made(), made(target=1), made(source=1), made(caption="b"), made()] == [1, 0, 0, 1, 1, 0]


def test_random_crops_need_variants_and_then_match_the_batch(table, tmp_path):
    reader = Reader("caption", "image", "refs")
    crop = Crop(scale=(0.3, 1), flip=0.5)
    with pytest.raises(SettingError, match=r"embeddings of pictures.*Cache\(variants=n\)"):
        make(edits(table), crop=crop, cache=reader.cache(tmp_path))
    loader = make(edits(table), crop=crop, cache=reader.cache(tmp_path, variants=2, pixels=False))
    loader.prepare(release=True)
    for _ in range(4):
        for batch in loader:
            reader.assert_read(batch)


def test_both_encoders_see_the_references_which_then_leave_the_batch(table, tmp_path):
    def pack(batch):
        rows = [torch.cat([each.flatten(1).T for each in refs]) for refs in batch["refs"]]
        return {"latent": batch["image"][:, :, ::4, ::4], "ref_tokens": rows}

    reader = Reader("caption", "refs")
    loader = make(edits(table), cache=reader.cache(tmp_path, latents=Encoder(pack, "vae", ["image", "refs"])))
    loader.prepare(release=True)
    for batch, plain in zip(loader, make(edits(table))):
        assert not {"image", "refs"} & batch.keys()
        assert batch["original_size"].equal(plain["original_size"])
        assert batch["ref_tokens_mask"].sum(1).tolist() == list(map(len, pack(plain)["ref_tokens"]))
        reader.assert_read({**plain, **batch})


def test_pictures_at_their_own_size_can_be_inputs(table, tmp_path):
    reader = Reader("caption", "image")
    loader = make(table.source(), image_size=None, cache=reader.cache(tmp_path))
    loader.prepare(release=True)
    for batch in loader:
        reader.assert_read(batch)


def test_rows_that_are_alike_do_not_count_as_left_out(table, tmp_path):
    records = [{"image": table.path.parent / "s000.png", "caption": "a"}] * 3
    loader = make(records, cache=Reader("caption", "image").cache(tmp_path, pixels=False))
    assert loader.prepare(release=True)[:3] == (1, 2, 0)


def test_a_changed_function_and_wrong_inputs_are_refused(table, tmp_path):
    def loader(function, inputs=("caption", "image"), **settings):
        return make(edits(table), cache=Cache(tmp_path, None, None, Encoder(function, "e", inputs), False), **settings)

    loader(lambda batch: batch["image"][:, 0, 0].float()).prepare()
    with pytest.raises(CacheError, match="gives other results"):
        loader(lambda batch: batch["image"][:, 1, 5].float() * 3).prepare()
    with pytest.raises(SettingError, match="one of caption, image, refs, score, not 'imag'"):
        loader(len, ["imag"])
    with pytest.raises(SettingError, match="a transform"):
        loader(len, transform=lambda image: image)


@pytest.mark.parametrize("inputs", [["caption"], ["caption", "image"]])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_an_error_has_its_traceback_and_the_keys_and_is_no_damage(table, tmp_path, inputs, is_prepared):
    def fragile(batch):
        if len(batch["caption"]) > 1:
            raise OSError("out of memory")
        return torch.ones(1, 2)

    loader = make(table.source(), shuffle=False, cache=Cache(tmp_path, embeddings=Encoder(fragile, "e", inputs)))
    with pytest.raises(SampleError, match="embedding encoder failed .*s000.*s001.*s002.*OSError: out of") as caught:
        loader.prepare() if is_prepared else epochs(loader)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "fragile"
    assert not loader.damaged


def test_padding_that_a_column_causes_is_refused(tmp_path):
    def padded(batch):
        return [torch.ones(max(map(len, batch["task"]))) for _ in batch["task"]]

    records = [{"image": encoded(picture(8, 8)), "caption": "a", "task": "a" * length} for length in (5, 2, 9)]
    loader = make(Source(records, columns=["task"]), cache=Cache(tmp_path, embeddings=Encoder(padded, "e", ["task"])))
    with pytest.raises(CacheError, match="depends on the other captions"):
        loader.prepare()


@pytest.mark.parametrize("layout", ["tar", "lists"])
def test_a_result_is_not_served_for_the_same_files_under_other_names(tmp_path, settled, layout):
    def look(batch):
        rows = zip(batch["a"], batch.get("b", batch["a"]))
        return torch.tensor([[float(sum(each.sum() for each in cell)) for cell in row] for row in rows])

    files = {f"0.{name}.png": encoded(picture(8, 8, seed), "PNG") for seed, name in enumerate("wxyz")}
    folder = write_files(tmp_path / "set", {"0.tar": tar_bytes({**files, "0.txt": "a"})} if layout == "tar" else files)
    w, x, y, z = (str(folder / name) for name in files)
    sources = [Source(folder, images={"t": "w.png", one: "x.png", other: "y.png"}) for one, other in ("ab", "ba")]
    inputs = ["a"]
    if layout == "lists":
        records = [{"t": w, "a": a, "b": b, "caption": "a"} for a, b in (([x, y], [z]), ([x], [y, z]))]
        sources = [Source([record], images=["t", "a", "b"]) for record in records]
        inputs = ["a", "b"]
    for source in sources:
        (batch,) = make(source, image_size=None, cache=Cache(tmp_path, embeddings=Encoder(look, "e", inputs)))
        assert batch["embedding"].equal(look({name: batch[name] for name in inputs}))
