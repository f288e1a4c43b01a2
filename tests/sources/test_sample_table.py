"""What must hold for every dataset, whatever its form."""

import hashlib
import itertools
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders import Split
from loaders.errors import LoaderError
from tests.forms import FOLDERS, RECORDS, Sample, csv_text, delivered, parquet_bytes, plain_samples, source_in
from tests.helpers import LENIENT, json_lines, write_files

WITH_COLUMNS = [
    *RECORDS,
    *("sidecar", "imagefolder", "jsonl", "csv", "parquet table", "parquet shard", "parquet shard without paths", "tar"),
]
CAPTIONS = ["a fox", 'a "red" fox, in snow', "NA", "007", "null; none|1,5", "狐狸 é"]


@pytest.fixture
def fresh_folder(tmp_path):
    """Gives each of a test's examples a folder of its own."""
    numbers = itertools.count()
    return lambda: tmp_path / f"example{next(numbers)}"


@st.composite
def datasets(draw, splits=("train", "train", "train", "test")):
    numbers = sorted(draw(st.sets(st.integers(0, 255), min_size=6, max_size=16)))
    cells = st.tuples(
        st.sampled_from(CAPTIONS),
        st.sampled_from([0.25, 1.0, 4.5, 7.0]),
        st.sampled_from(["Bo", "Ann Lee", ""]),
        st.sampled_from(splits),
    )
    first = Sample(numbers[0], "a fox")  # So each column has a value, and the training split a sample.
    return [first, *(Sample(number, *draw(cells)) for number in numbers[1:])]


def rating(sample):
    """Returns what the joined table says of a sample."""
    return sample.number % 5


def rated(samples, kind, folder):
    """Returns a table to join. Its rows are in another order, and one belongs to no sample."""
    rows = [{"id": "none", "rating": 9}, *({"id": sample.id, "rating": rating(sample)} for sample in samples[::-1])]
    if kind == "records":
        return rows
    content = {"csv": csv_text(rows), "jsonl": json_lines(*rows), "parquet": parquet_bytes(rows)}[kind]
    return write_files(folder, {f"ratings.{kind}": content}) / f"ratings.{kind}"


def is_held_out(key, share):
    """The rule as the manual states it."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "big") / 2**32 < share


# Each is a `where`, and whether it keeps a sample.
FILTERS = [
    (None, lambda sample: True),
    ({"score": (1, None)}, lambda sample: sample.score >= 1),
    ({"score": (None, 4.5), "artist": ["Bo", "Cy"]}, lambda sample: sample.score <= 4.5 and sample.artist == "Bo"),
    ({"rating": [0, 1, 3]}, lambda sample: rating(sample) in (0, 1, 3)),
    (lambda columns: columns["rating"] < columns["score"], lambda sample: rating(sample) < sample.score),
    ({"split": "test"}, lambda sample: sample.split == "test"),
]
# Each is a template, and the caption that it gives a sample, if any.
TEMPLATES = [
    (None, lambda sample: sample.caption),
    ("a picture", lambda sample: "a picture"),
    ("{rating} stars for {id}", lambda sample: f"{rating(sample)} stars for {sample.id}"),
    ("art by {artist}", lambda sample: sample.artist and f"art by {sample.artist}"),
]


@settings(max_examples=25)
@given(
    samples=datasets(),
    where=st.sampled_from(FILTERS),
    template=st.sampled_from(TEMPLATES),
    table=st.sampled_from(["records", "csv", "jsonl", "parquet"]),
    limit=st.none() | st.integers(1, 12),
    part=st.sampled_from([None, "train", "validation"]),
    has_key=st.booleans(),
)
def test_one_dataset_gives_the_same_samples_in_every_form(
    fresh_folder, samples, where, template, table, limit, part, has_key
):
    condition, keeps = where
    pattern, caption_of = template
    asks_for_a_split = isinstance(condition, dict) and "split" in condition
    chosen = [sample for sample in samples if keeps(sample) and (asks_for_a_split or sample.split == "train")]
    chosen = [sample for sample in chosen if caption_of(sample)][:limit]
    if part:
        chosen = [sample for sample in chosen if is_held_out(sample.id, 0.4) == (part == "validation")]
    expected = [(sample.number, caption_of(sample), sample.score, rating(sample)) for sample in chosen]

    entries = ["score", "rating"]
    join = rated(samples, table, fresh_folder())
    key = "id" if has_key or part else None
    for form in WITH_COLUMNS:
        source = source_in(
            form,
            samples,
            fresh_folder(),
            key=key,
            join=join,
            where=condition,
            caption=pattern,
            limit=limit,
            columns=entries,
        )
        arguments = {"split": part and Split(part, 0.4), "errors": LENIENT}
        if expected:
            assert delivered(source, entries, **arguments) == expected, form
        else:
            with pytest.raises(LoaderError):
                delivered(source, entries, **arguments)


def stray_files(paths):
    """Returns files that lie around in real datasets, most of which mention the pictures."""
    digests = {path: hashlib.md5(path.encode()).hexdigest() for path in paths}
    scores = [{"image": path, "aesthetic": number / 3} for number, path in enumerate(paths)]
    credits = [{"file": path, "author": "Ann Lee", "license": "CC BY 4.0"} for path in paths]

    def lines(form):
        return "".join(form.format(path=path, digest=digests[path], n=n) + "\n" for n, path in enumerate(paths))

    return {
        "LICENSE.txt": "Permission is hereby granted, free of charge,\nto any person obtaining a copy.\n",
        "README.md": "---\nlicense: mit\n---\n# Things\n",
        "readme.txt": "Photos of things.\n",
        "MD5SUMS": lines("{digest}  {path}"),
        "checksums.txt": lines("{digest}  {path}"),
        "checksums.json": json.dumps(digests),
        "sha256.csv": "file,sha256\n" + lines("{path},{digest}"),
        "files.txt": lines("{path}"),
        "images.txt": lines("{n} {path}"),
        "filelist.json": json.dumps(paths),
        "labels.txt": lines("{path} {n}"),
        "scores.csv": csv_text(scores),
        "scores.jsonl": json_lines(*scores),
        "scores.parquet": parquet_bytes(scores),
        "credits.txt": lines("{path} Photo by Ann Lee on Flickr"),
        "attribution.csv": csv_text(credits),
        "download.log": lines("saved {path}"),
        "errors.txt": lines("{path}: retried after a timeout"),
        "caption_log.txt": lines("{path} was done in {n} seconds"),
        "data_licenses.txt": lines("{path} Creative Commons Attribution"),
        "caption_scores.json": json.dumps({score["image"]: score["aesthetic"] for score in scores}),
        "ocr.csv": "image,text\n" + lines("{path},STOP"),
        "dataset_info.json": json.dumps({"description": "Photos of things", "size": len(paths)}),
        ".DS_Store": b"\0\0\0\1Bud1",
    }


@pytest.mark.parametrize("form", FOLDERS)
@settings(max_examples=10)
@given(data=st.data())
def test_stray_files_change_nothing(fresh_folder, form, data):
    samples = [Sample(number, f"a {colour} thing") for number, colour in enumerate(["red", "green", "blue", "pale"])]
    files = FOLDERS[form](samples)
    paths = [path for path in files if path.endswith(".png")] or [sample.path for sample in samples]
    strays = stray_files(paths)
    folders = sorted({"", "extras/", *(path[: path.rfind("/") + 1] for path in files)})
    names = data.draw(st.just(sorted(strays)) | st.sets(st.sampled_from(sorted(strays)), min_size=1).map(sorted))
    placed = {data.draw(st.sampled_from(folders)) + name: strays[name] for name in names}

    folder = write_files(fresh_folder(), {**files, **placed})
    assert delivered(folder) == [(sample.number, sample.caption) for sample in samples]


@pytest.mark.parametrize("form", WITH_COLUMNS)
@settings(max_examples=6)
@given(samples=datasets(splits=["train"]), data=st.data(), key=st.sampled_from([None, "id"]))
def test_reordering_or_adding_samples_moves_no_other(fresh_folder, form, samples, data, key):
    before = data.draw(st.permutations(samples))[: len(samples) - 2]
    after = data.draw(st.permutations(samples))
    join = rated(samples, "records", None)

    def sides(dataset):
        source = source_in(form, dataset, fresh_folder(), key=key, join=join, columns=["score", "rating"])
        everything = delivered(source, ["score", "rating"])
        assert everything == sorted((each.number, each.caption, each.score, rating(each)) for each in dataset)
        parts = {part: numbers_in(source, part) for part in ("train", "validation")}
        assert sorted(parts["train"] + parts["validation"]) == sorted(each.number for each in dataset)
        return {(number, part) for part in parts for number in parts[part]}

    assert sides(before) < sides(after)


def numbers_in(source, part):
    try:
        return [number for number, _ in delivered(source, split=Split(part, 0.5))]
    except LoaderError as error:
        assert str(error).startswith("none of the ")
        return []


@pytest.mark.parametrize("form", [*RECORDS, "jsonl", "csv", "parquet shard", "parquet shard without paths"])
def test_rows_of_one_picture_stay_on_one_side(tmp_path, form):
    samples = [sample._replace(caption=caption) for caption in CAPTIONS[:3] for sample in plain_samples(12)]
    source = source_in(form, samples, tmp_path)
    training, validation = (numbers_in(source, part) for part in ("train", "validation"))
    assert training
    assert validation
    assert not set(training) & set(validation)
    assert len(training + validation) == len(samples)


@pytest.mark.parametrize("form", [*FOLDERS, *RECORDS])
def test_a_clean_dataset_gives_no_warning(tmp_path, caplog, recwarn, form):
    samples = [Sample(number, f"a {colour} thing") for number, colour in enumerate(["red", "green", "blue", "pale"])]
    with caplog.at_level(logging.WARNING):
        assert len(delivered(source_in(form, samples, tmp_path))) == len(samples)
    assert caplog.messages == []
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.parametrize("name, other", [("img", "mask"), ("image", "jpg"), ("images", "thumbnail"), ("webp", "depth")])
def test_records_and_parquet_take_the_same_column_for_the_picture(tmp_path, name, other):
    rows = [{other: Sample(9, "").png, name: each.png, "caption": each.caption} for each in plain_samples(2)]
    write_files(tmp_path, {"0.parquet": parquet_bytes(rows)})
    assert delivered(rows) == delivered(tmp_path) == [(0, "a photo of thing 0"), (1, "a photo of thing 1")]
