"""`Source(records)`: a `datasets.Dataset`, a list of dicts, or a user's own class."""

import io
import pickle
from datetime import date
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

from loaders import Cache, Encoder, Loader, Picture, Source
from loaders.errors import DatasetError, SettingError, StateError
from tests.helpers import assert_resumes_at_every_step, encoded, epochs, exif, picture, write_files
from tests.sets import make, sample

PIXELS = np.asarray(picture(24, 16))
PNG = encoded(Image.fromarray(PIXELS), "PNG")


@pytest.mark.parametrize("changes", [{}, {"processes": True}, {"cache": True}])
def test_a_picture_may_be_a_path_bytes_a_pil_image_or_an_array(tmp_path, changes):
    path = write_files(tmp_path, {"a.png": PNG}) / "a.png"
    turned = encoded(Image.fromarray(PIXELS).transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif(6))
    cells = [str(path), path, PNG, bytearray(PNG), {"bytes": PNG, "path": "x"}, {"bytes": None, "path": str(path)}]
    cells += [
        Image.open(path),
        Image.open(io.BytesIO(PNG)),
        Image.fromarray(PIXELS),
        Image.open(io.BytesIO(turned)).convert("RGB"),
    ]
    cells += [PIXELS, PIXELS / 255, PIXELS.tolist(), torch.from_numpy(PIXELS.copy()).permute(2, 0, 1)]
    changes = {**changes, "cache": tmp_path / "cache" if "cache" in changes else None}
    loader = make([{"image": cell, "text": "a"} for cell in cells], 20, buckets=[(16, 24), (24, 16)], **changes)
    for _ in range(2):
        (batch,) = loader
        assert len(batch["key"]) == len(cells)
        assert (batch["image"].permute(0, 2, 3, 1).numpy() == PIXELS).all()
    assert not loader.damaged


@pytest.mark.parametrize(
    "cell, words",
    [(np.zeros((5, 5, 6)), "is no picture"), (np.full((4, 4), 2.5), "not within 0..1"), (b"junk", "not an image")],
)
def test_a_record_that_is_no_picture_is_named_and_replaced(cell, words):
    loader = make([{"image": PNG, "text": "a"}, {"image": cell, "text": "b"}], shuffle=False)
    assert next(iter(loader))["caption"] == ["a", "a"]
    assert words in loader.damaged["1"]
    assert "<list of 2 records>, '1'" in loader.damaged["1"]


class OneOpenFile:
    """As written for a DataLoader: it is not safe on two threads."""

    def __init__(self, count):
        self.count = count
        self.position = None

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        self.position = n
        image = sample(n)["image"]
        return {"image": image, "caption": f"photo {self.position}", "n": np.int64(self.position)}


def test_a_class_of_the_users_own():
    def loader(records):
        return make(Source(records, columns=["n"]), buckets=True, workers=3)

    expected = epochs(loader([OneOpenFile(9)[n] for n in range(9)]), 2)
    assert epochs(loader(OneOpenFile(9)), 2) == expected
    assert epochs(pickle.loads(pickle.dumps(loader(OneOpenFile(9)))), 2) == expected
    assert_resumes_at_every_step(loader(OneOpenFile(9)), lambda: loader(OneOpenFile(9)), 2)


def test_records_of_paths_are_a_manifest(folder, monkeypatch):
    records = [{"file_name": f"00{n}.jpg", "caption": "a"} for n in range(3)]
    absolute = [{**each, "file_name": folder / each["file_name"]} for each in records]
    expected = epochs(make(Source(records, root=folder)))
    in_full = [[{**row, "key": (folder / row["key"]).as_posix()} for row in step] for step in expected]
    assert epochs(make(absolute)) == in_full
    monkeypatch.chdir(folder)
    assert epochs(make(records)) == expected
    assert expected[0][0]["key"].endswith(".jpg")


def test_saved_state_notices_other_records():
    records = [sample(n) for n in range(6)]
    with pytest.raises(StateError, match="records was"):
        make(records[::-1]).load_state_dict(make(records).state_dict())


@pytest.mark.parametrize(
    "records, kind, words",
    [
        (iter([]), SettingError, "records with len"),
        (Source([1, 2]), DatasetError, "record 0: each record must be one"),
        ([{"a": PNG, "b": PNG, "text": "a"}], DatasetError, r"\['a', 'b'\] could be the image"),
        ([{"image": PNG}], DatasetError, "usual name for captions"),
        ([{"image": 7.5, "text": "a"}], DatasetError, "record 0: 'image' must be one file's path, not 7.5"),
        (Source([{"image": PNG, "text": "a"}], columns=["image2"]), DatasetError, "no column 'image2'"),
        (Source([{"image": PNG, "text": "a"}], columns={"x": "image"}), DatasetError, "name it in images="),
    ],
)
def test_bad_records_are_named(records, kind, words):
    with pytest.raises(kind, match=words):
        make(records)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    rows = [{"image": sample(n)["image"], "text": f"photo {n}", "n": n, "kind": n % 2} for n in range(20)]
    whole = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    whole = whole.cast_column("kind", datasets.ClassLabel(names=["owl", "cat"]))
    folder = tmp_path_factory.mktemp("saved")
    whole.save_to_disk(folder, num_shards=3)
    return datasets.load_from_disk(folder), folder


@pytest.mark.tooling
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.filter(lambda n: n % 3, input_columns="n").shuffle(1),
        lambda rows: rows.select([7, 3, 3, 19, 0]),
        lambda rows: (
            rows.shuffle(2).map(lambda text: {"text": f"new {text}"}, input_columns="text").select(range(2, 9))
        ),
        lambda rows: rows.with_format("torch"),
        lambda rows: rows.with_transform(lambda batch: {**batch, "text": [f"new {text}" for text in batch["text"]]}),
    ],
)
def test_a_dataset_is_read_as_it_stands(dataset, tmp_path, change):
    rows = change(dataset[0])
    plain = [{"image": sample(int(each["n"]))["image"], "text": each["text"], "n": int(each["n"])} for each in rows]

    def steps(records, **changes):
        found = epochs(make(Source(records, columns=["n"]), buckets=True, **changes), 2)
        return [[{**row, "key": None} for row in step] for step in found]

    assert steps(rows) == steps(plain) == steps(rows, processes=True) == steps(rows, cache=tmp_path)
    assert_resumes_at_every_step(make(rows), lambda: make(rows), 1)


@pytest.mark.tooling
def test_a_cache_outlasts_a_shuffle_and_saved_state_does_not(dataset, tmp_path):
    def loader(rows):
        return make(rows, cache=Cache(tmp_path, latents=Encoder(lambda batch: batch["image"], "same")))

    assert loader(dataset[0]).prepare().made == 20
    assert loader(dataset[0].shuffle(1).flatten_indices()).prepare()[:2] == (0, 20)
    with pytest.raises(StateError, match="dataset was"):
        make(dataset[0].shuffle(1)).load_state_dict(make(dataset[0].shuffle(2)).state_dict())


@pytest.mark.tooling
def test_a_saved_dataset_its_splits_and_its_class_labels(dataset, tmp_path):
    import datasets

    rows, folder = dataset
    splits = datasets.DatasetDict(test=rows.select([0]), train=rows.select([1, 2]))
    splits.save_to_disk(tmp_path / "splits")
    assert epochs(make(folder)) == epochs(make(rows))
    loader = make(Source(tmp_path / "splits", columns=["label"], caption="a photo of a {kind}"), shuffle=False)
    (batch,) = loader
    assert (batch["label"].tolist(), batch["caption"]) == ([1, 0], ["a photo of a cat", "a photo of a owl"])
    assert loader.classes == {"label": ["owl", "cat"]}
    assert len(Loader(Source(rows, where={"kind": "cat"}), 1)) == 10
    with pytest.raises(SettingError, match=r"choose one, as in dataset\['test'\]"):
        make(splits)
    with pytest.raises(SettingError, match="A streamed set"):
        make(rows.to_iterable_dataset())


@pytest.mark.tooling
@pytest.mark.parametrize("as_parquet", [False, True])
def test_classes_have_their_names_in_lists_and_nested_columns(tmp_path, as_parquet):
    import datasets

    def source(names, **settings):
        label = datasets.ClassLabel(names=names)
        features = {"image": datasets.Image(), "tags": datasets.List(label), "meta": {"kind": label}}
        cells = {"image": [PNG] * 2, "tags": [[0, 1], [1, 1]], "meta": [{"kind": 1}, {"kind": 0}]}
        rows = datasets.Dataset.from_dict(cells, datasets.Features(features))
        path = tmp_path / f"{names[0]}.parquet"
        rows.to_parquet(path)
        return Source(path if as_parquet else rows, caption="{meta.kind}: {tags}", columns=["tags"], **settings)

    loader = make([source(["owl", "cat"], where={"meta.kind": "cat"}), source(["dog", "owl"])], shuffle=False)
    (batch,) = loader
    assert batch["caption"] == ["cat: owl, cat", "owl: dog, owl", "dog: owl, owl"]
    assert (loader.classes, batch["tags"].tolist()) == ({"tags": ["cat", "dog", "owl"]}, [[2, 0], [1, 2], [2, 2]])


@pytest.mark.tooling
def test_a_datasets_decimals_json_and_dates():
    import datasets

    def loader(day):
        cells = {"image": [PNG], "price": [Decimal("1.25")], "meta": [{"a": 3}], "day": [date(2020, 1, day)]}
        rows = datasets.Dataset.from_dict(cells).cast_column("meta", datasets.Json())
        return make(Source(rows, caption="{meta.a}", columns=["price", "day"]))

    (batch,) = loader(1)
    assert (batch["caption"], batch["price"].tolist(), batch["day"]) == (["3"], [1.25], [date(2020, 1, 1)])
    with pytest.raises(StateError, match="values of day"):
        loader(2).load_state_dict(loader(1).state_dict())


@pytest.mark.tooling
def test_a_data_frame_with_lists_and_an_index(tmp_path):
    import pandas

    plain = [{**sample(n), "text": [f"photo {n}", "a photo"], "emb": sample(n)["emb"].tolist()} for n in range(4)]
    pandas.DataFrame(plain).set_index("id").to_parquet(tmp_path / "all.parquet")

    def steps(records):
        images = {"image": "image", "refs": Picture("refs", aligned=False)}
        return epochs(make(Source(records, images, latents="emb", columns={"e": "emb"}, key="id")), 2)

    assert steps(pandas.read_parquet(tmp_path / "all.parquet")) == steps(plain)


def test_small_arrays_in_records_serve_as_lists_do():
    def source(**settings):
        record = {"image": PNG, "text": np.array(["a"]), "box": np.arange(2), "v": torch.ones(2, dtype=torch.bfloat16)}
        return Source([record], **settings)

    assert next(iter(make(source(columns=["v"]))))["v"].tolist() == [[1, 1]]
    assert next(iter(make(source(caption="{text} at {box}"))))["caption"] == ["a at 0, 1"]
    with pytest.raises(DatasetError, match="leaves none"):
        make(source(where={"box": [1, "a"]}))


@pytest.mark.parametrize("rule, kept", [((0.1, 0.3), 3), (0.3, 1), ([0.1, 0.4], 2), ((0.7, 1e99), 3)])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_a_filter_is_as_precise_as_its_column(rule, kept, kind):
    records = [{"image": PNG, "text": "a", "score": kind(n / 10)} for n in range(10)]
    assert len(make(Source(records, where={"score": rule}), 1)) == kept
