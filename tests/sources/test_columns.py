"""`Source(columns=...)`: further batch entries from a table."""

import pyarrow
import pyarrow.parquet
import pytest
import torch

from loaders import Cache, Encoder, Loader, Source
from loaders.errors import CacheError, DatasetError, SettingError, StateError
from tests.helpers import assert_resumes_at_every_step, epochs, json_lines, valid_rows, write_files, write_pairs


def record(n):
    values = {
        "label": n,
        "score": n / 2,
        "safe": n % 2 == 0,
        "box": [n, 1],
        "note": f"n{n}",
        "meta": {"year": 2000 + n},
    }
    return {"image": f"{n:03d}.jpg", "caption": f"photo {n}", "tags": ["a"] * n, **values}


def manifest(folder, records, damaged=()):
    return write_files(write_pairs(folder, len(records), damaged), {"all.jsonl": json_lines(*records)}) / "all.jsonl"


def make(path, columns, **changes):
    return Loader(Source(path, columns=columns), 3, **{"image_size": 8, "shuffle": False, **changes})


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "imagefolder", "function"])
def test_each_kind_of_value_gets_its_type(tmp_path, kind):
    records = [record(n) for n in range(3)]
    path = manifest(tmp_path, records)
    layout = None
    if kind == "parquet":
        path = tmp_path / "all.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif kind == "imagefolder":
        path = write_files(tmp_path, {"metadata.jsonl": json_lines(*records).replace('"image"', '"file_name"')})
    elif kind == "function":
        path = tmp_path

        def layout(_):
            return reversed(records)

    columns = ["label", "score", "safe", "box", "note", "tags", "meta.year"]
    (batch,) = Loader(Source(path, columns=columns, layout=layout), 3, image_size=8, shuffle=False)
    assert {name: (batch[name].dtype, batch[name].tolist()) for name in columns if name not in ("note", "tags")} == {
        "label": (torch.int64, [0, 1, 2]),
        "score": (torch.float32, [0, 0.5, 1]),
        "safe": (torch.bool, [True, False, True]),
        "box": (torch.int64, [[0, 1], [1, 1], [2, 1]]),
        "meta.year": (torch.int64, [2000, 2001, 2002]),
    }
    assert batch["note"] == ["n0", "n1", "n2"]
    assert batch["tags"] == [[], ["a"], ["a", "a"]]


def test_a_list_is_the_callers_to_change(tmp_path):
    loader = make(manifest(tmp_path, [record(0), record(1)]), ["tags"], workers=0)
    next(iter(loader))["tags"][1].clear()
    assert next(iter(loader))["tags"] == [[], ["a"]]


def test_a_csv_files_cells_are_read_as_they_are_spelled(tmp_path):
    table = "image;caption;Class ID;score;safe;code\n000.jpg;a;1;1e-1;TRUE;007\n001.jpg;b; -2 ;3;false;12\n"
    write_files(write_pairs(tmp_path, 2), {"all.csv": table})
    (batch,) = make(tmp_path / "all.csv", {"label": "class_id", "score": "score", "safe": "safe", "code": "code"})
    assert batch["label"].tolist() == [1, -2]
    assert batch["score"].tolist() == pytest.approx([0.1, 3])
    assert batch["safe"].tolist() == [True, False]
    assert batch["code"] == ["007", "12"]


@pytest.mark.parametrize(
    "cells", [("1", "2", odd) for odd in ("n/a", "NaN", "#DIV/0!", "1,000", "1.000", "1 000", "2,5")]
)
def test_a_csv_cell_that_is_no_plain_number_is_named(tmp_path, cells):
    table = "image;caption;score\n" + "".join(f"00{n}.jpg;a;{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(DatasetError, match=f"line 4: the column 'score' holds '{cells[2]}', which is no plain number"):
        make(write_files(write_pairs(tmp_path, 3), {"all.csv": table}) / "all.csv", ["score"])


@pytest.mark.parametrize("changes", [{}, {"processes": True}, {"buckets": True, "image_size": 32}, {"cache": True}])
def test_a_value_follows_its_sample_through_substitutes_and_mixes(tmp_path, settled, changes):
    first = manifest(tmp_path / "a", [record(n) for n in range(9)], damaged={2, 5})
    second = manifest(tmp_path / "b", [{**record(n), "class": 100 + n} for n in range(4)])
    (tmp_path / "a" / "008.jpg").unlink()
    sources = [Source(first, columns=["label", "note"]), Source(second, columns={"note": "note", "label": "class"})]
    changes = {"image_size": 8, **changes, "cache": tmp_path / "cache" if "cache" in changes else None}
    loader = Loader(sources, 3, workers=2, **changes)
    found = valid_rows(epochs(loader, 2))
    assert len(found) == 24
    assert loader.stats.replaced == 4
    for row in found:
        number = int(row["key"][:3])
        assert (row["label"], row["note"]) == (number + 100 * row["source_index"], f"n{number}")


def test_saved_state_knows_the_columns(tmp_path):
    path = manifest(tmp_path, [record(n) for n in range(5)])
    assert_resumes_at_every_step(make(path, ["label"], shuffle=True), lambda: make(path, "label", shuffle=True), 2)
    with pytest.raises(StateError, match=r"column label was \['label'\] and is now \['score'\]"):
        make(path, {"label": "score"}).load_state_dict(make(path, ["label"]).state_dict())


@pytest.mark.parametrize(
    "change, columns, words",
    [
        ({}, ["lable"], "no column 'lable' .* did you mean 'label'"),
        ({}, ["meta.yaer"], "no record has a value for 'meta.yaer'"),
        ({"label": None}, ["label"], "all.jsonl, line 3: the column 'label' has no value"),
        ({"label": "two"}, ["label"], "line 3: the column 'label' holds 'two', but elsewhere it holds such as 0"),
        ({"label": True}, ["label"], "line 3: the column 'label' holds True"),
        ({"label": 2**70}, ["label"], "line 3: the column 'label' holds 1180"),
        ({"score": float("nan")}, ["score"], "line 3: the column 'score' holds nan, which is no finite float32"),
        ({"score": 1e300}, ["score"], "line 3: .* no finite float32"),
    ],
)
def test_a_bad_column_or_value_is_named(tmp_path, change, columns, words):
    with pytest.raises(DatasetError, match=words):
        make(manifest(tmp_path, [record(0), record(1), {**record(2), **change}]), columns)


def test_what_cannot_work_is_refused(tmp_path):
    path = manifest(tmp_path / "set", [record(0)])
    refused = {
        "already have an entry 'caption'": lambda: make(path, ["caption"]),
        "already have an entry 'image'": lambda: make(path, ["image"]),
        "must give the same entries": lambda: Loader([Source(path, columns=["label"]), path], 1),
        "Source.columns must be": lambda: Source(path, columns=[3]),
    }
    for words, build in refused.items():
        with pytest.raises(SettingError, match=words):
            build()
    cache = Cache(tmp_path / "cache", latents=Encoder(lambda batch: {"label": batch["image"]}, "vae"))
    with pytest.raises(CacheError, match="returns 'label'"):
        list(make(path, ["label"], cache=cache))
