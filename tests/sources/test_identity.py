"""A sample keeps its own caption and columns, and is known by itself alone."""

import itertools
import random

import pytest
from PIL import Image

from loaders import Loader, Shards, Source, Split
from loaders.errors import DatasetError, SettingError
from tests import forms
from tests.forms import delivered, plain_samples
from tests.helpers import LENIENT, write_files

SAMPLES = plain_samples(8)
PAIRS = [(sample.number, sample.caption) for sample in SAMPLES]


def keys(source, **settings):
    return [key for batch in Loader(source, 64, image_size=2, shuffle=False, **settings) for key in batch["key"]]


def test_shuffling_the_users_list_changes_nothing():
    records = forms.embedded(SAMPLES, with_paths=False)
    loader = Loader(records, 8, image_size=2, dtype="uint8", shuffle=False)
    random.Random(0).shuffle(records)
    batch = next(iter(loader))
    assert list(zip(batch["image"][:, 0, 0, 0].tolist(), batch["caption"])) == PAIRS


def test_records_that_are_drawn_anew_are_refused():
    class Drawn:
        draws = itertools.cycle(SAMPLES[:7])

        def __len__(self):
            return 8

        def __getitem__(self, _):
            sample = next(self.draws)
            return {"image": sample.png, "caption": sample.caption}

    with pytest.raises(DatasetError, match="could get another's caption"):
        delivered(Drawn())


def test_a_join_never_goes_by_row_number():
    records = [{"image": each.png, "caption": each.caption, "id": 7 - each.number} for each in SAMPLES]
    joined = [{"id": 7 - number, "own": number} for number in range(8)]
    assert delivered(Source(records, join=joined, columns=["own"]), ["own"]) == [(*pair, pair[0]) for pair in PAIRS]
    unnamed = [{"image": each.png, "caption": each.caption} for each in SAMPLES]
    with pytest.raises(DatasetError, match="A row's number is no key"):
        delivered(Source(unnamed, join=joined))


def test_another_folders_records_rename_no_sample(tmp_path):
    write_files(tmp_path, {**forms.pictures(SAMPLES, "a/"), **forms.pictures(SAMPLES, "b/")})
    paths = [(tmp_path / folder / f"{sample.id}.png").as_posix() for folder in "ab" for sample in SAMPLES]
    records = [{"image": path, "caption": "a"} for path in paths]
    assert keys(records[:8]) == keys(records)[:8] == paths[:8]


def test_keys_that_would_part_a_picture_are_refused(tmp_path):
    records = [{**SAMPLES[0].record(), "id": number} for number in range(20)]
    source = Source(records, key="id", root=write_files(tmp_path, forms.pictures(SAMPLES)))
    with pytest.raises(DatasetError, match="on both sides of the split"):
        Loader(source, 2, split=Split("train", 0.5))


def test_exclude_takes_any_path_to_a_picture(tmp_path, monkeypatch):
    write_files(tmp_path, {**forms.pictures(SAMPLES), **forms.captions(SAMPLES)})
    monkeypatch.chdir(tmp_path)
    left = keys("images", exclude=["images/s001.png", "./s002.png", tmp_path / "images/s003.png"])
    assert len(left) == 8
    assert set(left) == {f"s00{number}.png" for number in (0, 4, 5, 6, 7)}
    with pytest.raises(SettingError, match="match no sample.*such as 's000.png'"):
        keys("images", exclude=["s001"])


def test_a_caption_that_lost_its_picture_serves_no_other(tmp_path):
    files = {**forms.pictures(SAMPLES[:3], "cats/"), **forms.captions(SAMPLES[:2], "cats/")}
    files.update({**forms.pictures(SAMPLES[3:], "dogs/"), **forms.captions(SAMPLES[2:], "dogs/")})
    assert delivered(write_files(tmp_path, files)) == PAIRS[:2] + PAIRS[3:]


@pytest.mark.parametrize("name", ["s000_mask.png", "s000-masklabel1.png"])
def test_a_mask_is_no_sample(tmp_path, name):
    write_files(tmp_path, {**forms.pictures(SAMPLES[:2], "1_fox/"), f"1_fox/{name}": SAMPLES[7].png})
    assert delivered(tmp_path) == [(0, "fox"), (1, "fox")]


@pytest.mark.parametrize("settings", [{}, {"root": "images"}])
def test_paths_from_another_machine(tmp_path, monkeypatch, settings):
    rows = [{"image": rf"E:\data\images\{sample.id}.png", "caption": sample.caption} for sample in SAMPLES]
    monkeypatch.chdir(write_files(tmp_path, {**forms.pictures(SAMPLES), "a.csv": forms.csv_text(rows)}))
    assert delivered(Source("a.csv", **settings)) == PAIRS


def test_a_filter_tells_large_numbers_apart_beside_a_missing_one():
    values = [2**60, 2**60 + 1, 2**60 + 2, None]
    records = [{"image": each.png, "caption": each.caption, "n": n} for each, n in zip(SAMPLES, values)]
    assert delivered(Source(records, where=lambda columns: columns["n"] == 2**60 + 1)) == PAIRS[1:2]


@pytest.mark.parametrize("missing", [None, float("nan"), "", [None]])
def test_a_template_never_spells_a_missing_value(missing):
    records = [{"image": each.png, "artist": artist} for each, artist in zip(SAMPLES, ["Bo", ["Cy", None], missing])]
    assert delivered(Source(records, caption="by {artist}"), errors=LENIENT) == [(0, "by Bo"), (1, "by Cy")]


def test_a_record_that_holds_itself_is_named():
    record = {"image": SAMPLES[0].png, "caption": "a"}
    record["itself"] = record
    with pytest.raises(DatasetError, match="record 0.*nested"):
        Loader([record], 1)


def test_records_that_are_too_many_are_refused_at_once():
    class Endless:
        def __len__(self):
            return 10**12

        def __getitem__(self, _):
            raise AssertionError("it was read")

    with pytest.raises(DatasetError, match="limit of"):
        Loader(Endless(), 1)


def as_records(rows, _):
    return rows


def as_parquet(rows, folder):
    return write_files(folder, {"0.parquet": forms.parquet_bytes(rows)})


@pytest.mark.parametrize("form", [as_records, as_parquet])
def test_embedded_pictures_may_share_a_name(tmp_path, form):
    rows = [each.record(image={"bytes": each.png, "path": f"{each.number % 2}.png"}) for each in SAMPLES]
    given = form(rows, tmp_path)
    assert len(set(keys(given))) == 8
    parts = [delivered(Source(given, key="id"), split=Split(part, 0.5)) for part in ("train", "validation")]
    assert sorted(parts[0] + parts[1]) == PAIRS
    with pytest.raises(DatasetError, match="'0.png', which could mean"):
        delivered(Source(given, join=[{"file_name": "0.png", "own": 0}], columns=["own"]))


@pytest.mark.parametrize("form", [as_records, as_parquet])
def test_a_stem_is_the_pictures_and_never_a_rows_number(tmp_path, form):
    named = form(forms.embedded(SAMPLES[2:4]), tmp_path / "a")
    assert delivered(Source(named, caption="{folder} {stem}")) == [(2, "images s002"), (3, "images s003")]
    with pytest.raises(DatasetError, match="no record has a value for 'stem'"):
        delivered(Source(form(forms.embedded(SAMPLES, False), tmp_path / "b"), key="stem"))


def test_a_join_prefers_file_names_to_an_id_that_counts_rows(tmp_path):
    records = [{**each.record(), "id": each.number} for each in SAMPLES]
    joined = [{"id": n, "file_name": each.path, "own": each.number} for n, each in enumerate(SAMPLES[::-1])]
    source = Source(records, root=write_files(tmp_path, forms.pictures(SAMPLES)), join=joined, columns=["own"])
    assert delivered(source, ["own"]) == [(*pair, pair[0]) for pair in PAIRS]


def test_a_side_does_not_depend_on_other_records_or_on_loading_a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, forms.pictures(plain_samples(30))))
    records = [{"image": str(tmp_path / each.path), "caption": "a"} for each in plain_samples(30)]
    half = Split("validation", 0.5)
    before = delivered(records, split=half)
    after = delivered([*records, {"image": SAMPLES[0].path, "caption": "b"}], split=half)
    assert set(after) - {(0, "b")} == set(before)
    opened = [{"image": Image.open(record["image"]), "caption": "a"} for record in records]
    assert delivered(opened, split=half) == before
    for record in opened:
        record["image"].load()
    assert delivered(opened, split=half) == before


def test_replaced_captions_outlast_a_join(tmp_path):
    write_files(
        tmp_path, {"set/0.parquet": forms.parquet_bytes(forms.embedded(SAMPLES[:2])), "new.csv": "key,text\ns001,new"}
    )
    joined = [{"id": each.id, "own": 1} for each in SAMPLES]
    source = Source(tmp_path / "set", text="caption", join=joined, shards=Shards(captions=tmp_path / "new.csv"))
    assert delivered(source) == [PAIRS[0], (1, "new")]
