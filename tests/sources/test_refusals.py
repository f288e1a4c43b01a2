"""A dataset that cannot be read for sure is refused with its cause, and each line that the error prints works."""

import json
from typing import NamedTuple

import pytest

import loaders
from loaders import Loader, Source
from loaders.errors import DatasetError
from tests import forms
from tests.forms import Sample, csv_text, delivered, parquet_bytes
from tests.helpers import json_lines, write_files
from tests.shards import tar_bytes

SAMPLES = [Sample(number, f"a {colour} thing") for number, colour in enumerate(["red", "green", "blue", "pale"])]
CAPTIONS = [sample.caption for sample in SAMPLES]
PICTURES = forms.pictures(SAMPLES)


class Case(NamedTuple):
    files: dict
    cause: str  # what the error must name
    captions: list = CAPTIONS  # what one of the lines must give
    path: str = ""


def rows(image="image", **columns):
    """Returns a record for each sample. Each further column is a format for its caption."""
    return [
        {image: sample.path, **{name: form.format(sample.caption) for name, form in columns.items()}}
        for sample in SAMPLES
    ]


def embedded(**columns):
    """Returns `rows` with the pictures' bytes in the place of their paths."""
    return [{**row, "image": sample.png} for row, sample in zip(rows(**columns), SAMPLES)]


def named(form):
    """Returns the pictures, at the paths that a format makes of their numbers and captions."""
    return {form.format(n=sample.number, name=sample.caption.replace(" ", "_")): sample.png for sample in SAMPLES}


def beside(ending, form):
    """Returns a file beside each picture, which holds `form` with the caption for "@"."""
    return {f"images/{sample.id}{ending}": form.replace("@", sample.caption) for sample in SAMPLES}


def lines(form):
    """Returns a text with a line for each sample, which a format makes of its path and caption."""
    return "".join(form.format(sample.path, sample.caption) + "\n" for sample in SAMPLES)


CASES = {
    "an unknown column": Case({**PICTURES, "a.csv": csv_text(rows(blurb="{}"))}, "blurb", path="a.csv"),
    "an unknown column in a folder": Case({**PICTURES, "a.csv": csv_text(rows(blurb="{}"))}, "blurb"),
    "an unknown column in Parquet": Case({"0.parquet": parquet_bytes(embedded(blurb="{}"))}, "blurb"),
    "an unknown field in a tar": Case({"0.tar": tar_bytes({**PICTURES, **beside(".json", '{"blurb": "@"}')})}, "blurb"),
    "an unknown field beside pictures": Case({**PICTURES, **beside(".json", '{"blurb": "@"}')}, "caption"),
    "a nested field": Case({**PICTURES, **beside(".json", '{"meta": {"blurb": "@"}}')}, "caption"),
    "two usual columns": Case(
        {**PICTURES, "a.jsonl": json_lines(*rows(caption="{}", text="no {}"))}, "text", path="a.jsonl"
    ),
    "an unknown column of images": Case(
        {**PICTURES, "a.csv": csv_text(rows("snap", caption="{}"))}, "snap", path="a.csv"
    ),
    "a table with no header": Case({**PICTURES, "things.txt": lines("{} {}")}, "no header"),
    "a map with no header": Case(
        {**PICTURES, "things.json": json.dumps({s.path: s.caption for s in SAMPLES})}, "no header"
    ),
    "two tables that differ": Case(
        {**PICTURES, "a.csv": csv_text(rows(caption="{}")), "b.csv": csv_text(rows(caption="no {}"))}, "two ways"
    ),
    "a table and caption files that differ": Case(
        {**PICTURES, **beside(".txt", "@"), "a.csv": csv_text(rows(caption="no {}"))}, "two ways"
    ),
    "two metadata files": Case(
        {
            **PICTURES,
            "metadata.csv": csv_text(rows("file_name", text="{}")),
            "metadata.jsonl": json_lines(*rows("file_name", text="no {}")),
        },
        "in one folder",
    ),
    "two suffixes": Case({**PICTURES, **beside("_en.txt", "@"), **beside("_de.txt", "ein Ding")}, "_de.txt"),
    "two roots": Case(
        {
            **forms.pictures(SAMPLES, "a/images/"),
            **forms.pictures(SAMPLES, "b/images/"),
            "a.csv": csv_text(rows(caption="{}")),
        },
        "could be in any",
        path="a.csv",
    ),
    "shards and pairs": Case(
        {"a.png": SAMPLES[0].png, "a.txt": "a cover", "0.tar": tar_bytes(forms.members(SAMPLES))}, "both shards"
    ),
    "a camera's folders": Case(named("100_FUJI/DSCF000{n}.png"), "camera", ["100_FUJI"] * 4),
    "names with underscores": Case(
        named("{name}.png"), "no image-caption pairs", [c.replace(" ", "_") for c in CAPTIONS]
    ),
    "class folders": Case(named("fox/{n}.png"), "no image-caption pairs", ["fox"] * 4),
    "a folder for each sample": Case(
        {**named("{n}/image.png"), **{f"{sample.number}/caption.txt": sample.caption for sample in SAMPLES}},
        "4 captions",
    ),
    "COCO's file under another name": Case({**PICTURES, "labels.json": forms.coco(SAMPLES)}, "no image-caption pairs"),
    "metadata for a few of the pairs": Case(
        {**PICTURES, **beside(".txt", "@"), "metadata.jsonl": json_lines(rows("file_name", text="{}")[0])}, "two ways"
    ),
    "titles that are files' names": Case(
        {**PICTURES, **beside(".json", '{"title": "DSC_0042"}')}, "no image-caption pairs", [""] * 4
    ),
    "few captions": Case({**PICTURES, "images/s000.txt": "a fox"}, "75%", ["a fox", "", "", ""]),
    "captions that fit no picture": Case(
        {**named("1_fox/{n}.png"), **{f"1_fox/caption {n}.txt": "a" for n in range(4)}},
        "none is named",
        ["a photo"] * 4,
    ),
}


def offered(error):
    """Returns the sources that an error's lines spell out."""
    names = {name: getattr(loaders, name) for name in ("Source", "Captions", "Shards", "Picture")}
    return [eval(line, names) for line in map(str.strip, str(error).splitlines()[1:])]


@pytest.mark.parametrize("name", CASES)
def test_each_printed_line_loads_the_dataset(tmp_path, name):
    case = CASES[name]
    folder = write_files(tmp_path / "it's a set", case.files)
    with pytest.raises(DatasetError) as refusal:
        Loader(folder / case.path, 2)
    assert case.cause in str(refusal.value).splitlines()[0].replace(str(tmp_path), "")
    outcomes = [[caption for _, caption in delivered(source)] for source in offered(refusal.value)]
    assert case.captions in outcomes


def test_a_printed_line_keeps_the_other_settings(tmp_path):
    write_files(tmp_path, {**PICTURES, "a.csv": csv_text(rows(blurb="{}"))})
    with pytest.raises(DatasetError) as refusal:
        Loader(Source(tmp_path / "a.csv", limit=2), 2)
    assert delivered(offered(refusal.value)[0]) == [(0, "a red thing"), (1, "a green thing")]


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"index.json": "{}", "shard.00000.mds": b"\0"}, "MosaicML"),
        ({"a.mp4": b"\0", "a.txt": "a clip"}, "video"),
        ({"0.parquet": "version https://git-lfs.github.com/spec/v1\noid sha256:ab\n"}, "git lfs pull"),
        ({**PICTURES, **beside(".txt", "Car 0.00 0 -1.58 587.01 173.33")}, "boxes"),
        ({**named("1_fox/{n}.png"), "set.csv": "image,caption\n1_fox/0.png,caf\xe9".encode("cp1252")}, "encoding="),
        ({"photos.zip": b"PK"}, "must be unpacked"),
        ({**PICTURES, "metadata.jsonl": json_lines(*rows("file_name", text=""))}, "no caption"),
    ],
)
def test_what_cannot_be_loaded_is_named(tmp_path, files, cause):
    with pytest.raises(DatasetError, match=cause):
        Loader(write_files(tmp_path, files), 2)


@pytest.mark.parametrize(
    "files",
    [
        beside(".png.json", '{"caption": "@"}'),
        beside(".txt", "@\nNegative prompt: blurry\nSteps: 20, Sampler: Euler a"),
        {**forms.captions(SAMPLES, "text/"), **forms.pictures(SAMPLES, "masks/")},
        {**forms.captions(SAMPLES, "text/"), **{f"licenses/{sample.id}.txt": "CC BY" for sample in SAMPLES}},
        {**forms.captions(SAMPLES, "text/"), **{f"labels/{sample.id}.txt": "0 0.5 0.5 0.2 0.2" for sample in SAMPLES}},
        {**beside(".txt", "@"), "metadata.jsonl": json_lines(*rows("file_name", text="{}"))},
        {f"captions_ocr/{sample.id}.txt": sample.caption for sample in SAMPLES},
        {**beside(".json", '{"title": "My day out"}'), "captions.csv": csv_text(rows(caption="{}"))},
    ],
)
def test_what_is_sure_enough_loads_with_no_warning(tmp_path, caplog, files):
    assert [caption for _, caption in delivered(write_files(tmp_path, {**PICTURES, **files}))] == CAPTIONS
    assert caplog.messages == []


@pytest.mark.parametrize(
    "text, caption",
    [
        ("1girl\nsolo\nlong_hair\nsmile\n", "1girl, solo, long_hair, smile"),
        ("Subject: fox\nStyle: ink\nMood: calm", "Subject: fox Style: ink Mood: calm"),
    ],
)
def test_lines_of_tags_or_fields_are_one_caption(tmp_path, text, caption):
    assert delivered(write_files(tmp_path, {"a.png": SAMPLES[0].png, "a.txt": text})) == [(0, caption)]


def test_a_tar_beside_its_unpacked_pictures_does_not_take_over(tmp_path):
    samples = forms.plain_samples(40)
    files = {**forms.members(samples), "train.tar": tar_bytes(forms.members(samples[:2]))}
    assert len(delivered(write_files(tmp_path, files))) == 40


def test_names_do_not_stand_in_for_yaml_captions_unless_asked(tmp_path):
    write_files(tmp_path, {"a red fox.png": SAMPLES[0].png, "a red fox.yaml": "main_prompt: a fox in snow"})
    with pytest.raises(DatasetError, match="YAML captions") as refusal:
        Loader(tmp_path, 1)
    (source,) = offered(refusal.value)
    assert delivered(source) == [(0, "a red fox")]
