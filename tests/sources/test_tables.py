"""Manifests in CSV and JSON, as people save them."""

import json
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from loaders import Loader, Source
from loaders.errors import DatasetError
from loaders.sources.caption_cells import MAX_CAPTION_BYTES
from loaders.sources.tables.lines import MAX_LINE_CHARACTERS
from tests.helpers import encoded, json_lines, picture, samples_of, write_files

JPEG = encoded(picture(8, 8))
CLEAN = 'image,caption\nsub/a.jpg,"it’s ""NA"", too"\nb.jpg,007\nc.jpg,null\n'
EXPECTED = [("sub/a.jpg", 'it’s "NA", too'), ("b.jpg", "007"), ("c.jpg", "null")]
TABBED = 'image\tcaption\nsub/a.jpg\tit’s "NA", too\nb.jpg\t007\nc.jpg\tnull\n'


def table(folder, content, name="set.csv"):
    return write_files(folder, {"sub/a.jpg": JPEG, "b.jpg": JPEG, "c.jpg": JPEG, name: content}) / name


VARIANTS = {
    "clean": CLEAN,
    "semicolons": TABBED.replace("\t", ";"),
    "tabs": TABBED,
    "pipes": TABBED.replace("\t", "|"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": TABBED.encode("utf-16"),
    "header's case and spaces": CLEAN.replace("image,caption", " File Name , CAPTION "),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "titles": "Image\nMy set, exported today; final\n\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + TABBED.replace("\t", ";"),
    "backslashes": CLEAN.replace("sub/", ".\\sub\\"),
    "spaces around cells": CLEAN.replace("jpg,", "jpg , ").replace('too"', 'too" '),
    "an index column and empty ones": "".join(f"{n or ''},{line},,\n" for n, line in enumerate(CLEAN.splitlines())),
    "joined files": CLEAN.replace("c.jpg", "image,caption\nc.jpg"),
    "no header": CLEAN.partition("\n")[2],
    "no header, captions first": "".join("\t".join(line.split("\t")[::-1]) + "\n" for line in TABBED.splitlines()[1:]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_reads_as_the_clean_file(tmp_path, variant):
    assert samples_of(table(tmp_path, VARIANTS[variant])) == EXPECTED


def test_a_line_in_another_encoding_is_named(tmp_path):
    content = "image,text\nb.jpg,café\n".encode() + "c.jpg,café\n".encode("cp1252")
    with pytest.raises(DatasetError, match="set.csv, line 3: is not utf-8 text.*encoding="):
        samples_of(table(tmp_path, content))


def test_quotes_in_a_tsv_never_swallow_records(tmp_path):
    path = table(tmp_path, 'image\ttext\nb.jpg\t"12 inches\nc.jpg\ta size of 7"\n', "set.tsv")
    assert samples_of(path) == [("b.jpg", '"12 inches'), ("c.jpg", 'a size of 7"')]
    assert samples_of(table(tmp_path, 'image\ttext\nb.jpg\t"two\nlines"\n', "set.tsv")) == [("b.jpg", "two\nlines")]


def test_columns_are_chosen_or_reported(tmp_path, caplog):
    path = table(tmp_path, "Photos\nid;Photo Path;Alt Text;title\n1;b.jpg;a cat;Cat\n")
    assert samples_of(Source(path, images="photo_path", text="alt text")) == [("b.jpg", "a cat")]
    assert not caplog.text
    assert samples_of(Source(path, images="Photo Path")) == [("b.jpg", "Cat")]
    assert "captions come from the column 'title'" in Loader(Source(path, images="Photo Path"), 1).sources[0].notes


def test_json_lists_and_parquet(tmp_path, monkeypatch):
    records = [{"image": key, "caption": [caption], "vector": [0.5]} for key, caption in EXPECTED]
    assert samples_of(table(tmp_path, json.dumps(records, indent=1), "list.json")) == EXPECTED
    assert samples_of(table(tmp_path, json_lines(*records), "lines.json")) == EXPECTED
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "set.parquet")
    assert samples_of(tmp_path / "set.parquet") == EXPECTED
    embedded = [{"image": {"bytes": JPEG, "path": "a.jpg"}, "text": "a"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), tmp_path / "set.parquet")
    with pytest.raises(DatasetError, match="holds its images inside it"):
        samples_of(Source(tmp_path / "set.parquet", layout="manifest"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DatasetError, match="needs the 'parquet' extra"):
        Loader(tmp_path / "set.parquet", 1)


@pytest.mark.parametrize(
    "content, words",
    [
        (CLEAN + "b.jpg,a cat, asleep\n", r"set.csv, line 5: 3 cells, but the columns are \['image', 'caption'\]"),
        (CLEAN + 'b.jpg,"never closed\n', r"line 5: unexpected end of data.*\['image', 'caption'\]"),
        ('image,text\nb.jpg,"12 inches\nc.jpg,7"\n', "line 2: a quoted cell runs on over later records"),
        ("image,text,text\nb.jpg,a,b\n", "line 1: columns must have different names"),
        ("photo,words,id\nb.jpg,a,1\n", r"none of the columns \['photo', 'words', 'id'\] has a usual name for images"),
        ("url,caption\nhttp://127.0.0.1/a.jpg,a\n", "download them first"),
        ("image,caption\nhttp://127.0.0.1/a.jpg,a\n", "line 2: 'image' holds URLs"),
        ("image,caption\nb.jpg,a\0\n", "line 2: holds NUL"),
        ("image,caption\n", "no records"),
        ("", "no records"),
    ],
)
def test_broken_csv(tmp_path, content, words):
    with pytest.raises(DatasetError, match=words):
        Loader(table(tmp_path, content), 1)


@pytest.mark.parametrize("name", ["set.csv", "set.jsonl"])
def test_an_endless_line_is_refused_without_reading_it(tmp_path, name):
    path = table(tmp_path, b"a" * (MAX_LINE_CHARACTERS + 9), name)
    with open(path, "ab") as file:
        file.truncate(4 << 30)
    tracemalloc.start()
    with pytest.raises(DatasetError, match="line 1: longer than the limit of 16,777,216"):
        Loader(path, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MAX_LINE_CHARACTERS


def test_nesting_is_limited_but_brackets_in_text_are_not(tmp_path):
    def nested(depth):
        return '{"image": "b.jpg", "text": "\\\\\\" ' + "[" * 500 + '\\\\", "x": ' + "[" * depth + "]" * depth + "}"

    assert len(samples_of(table(tmp_path, nested(99), "set.jsonl"))) == 1
    for name in ("set.jsonl", "set.json"):
        with pytest.raises(DatasetError, match="nested deeper than the limit of 100"):
            Loader(table(tmp_path, nested(100), name), 1)


def test_an_oversized_caption_costs_only_its_record(tmp_path):
    records = [
        {"image": "b.jpg", "text": "é" * (MAX_CAPTION_BYTES // 2 + 1)},
        {"image": "c.jpg", "text": "a" * 200_000},
    ]
    loader = Loader(table(tmp_path, json_lines(*records), "set.jsonl"), 1, tokenizer="simple")
    assert [batch["key"] for batch in loader] == [["c.jpg"]]
    assert "over 1,048,576 bytes" in loader.skipped[0].reason
