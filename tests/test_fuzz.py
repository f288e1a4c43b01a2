"""The Python parsers, on seeded mutations of valid files."""

import csv
import io
import json
import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loaders.sources.tables.json_text import _nests_too_deep
from loaders.sources.tables.read import read_table
from tests.fuzz_targets import TARGETS, run
from tests.helpers import DATA, write_files

pytestmark = pytest.mark.filterwarnings("ignore")
thorough = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))

EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)
WORDS = st.sampled_from(
    [
        "a.jpg",
        "",
        ".",
        "/",
        "..",
        "x" * 300,
        "\0",
        "\ud800",
        "file_name",
        "image_file_name",
        "_file_name",
        "text",
        "image",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_valid_so_that_mutations_reach_deep(scratch, name):
    target, seed = TARGETS[name]
    target(scratch / name, seed)


@pytest.mark.parametrize("name", TARGETS)
@thorough
@given(EDITS)
def test_mutated_bytes(scratch, name, edits):
    data = bytearray(TARGETS[name][1])
    for at, removed, added in edits:
        at %= len(data) + 1
        data[at : at + removed] = added
    run(name, scratch / name, bytes(data))


def mutated(draw, value):
    if isinstance(value, dict) and draw(st.integers(0, 5)):
        name = draw(st.sampled_from(list(value)) | WORDS)
        return {**value, name: mutated(draw, value.get(name))}
    if isinstance(value, list) and draw(st.integers(0, 5)):
        return [mutated(draw, value[0]), *value[draw(st.integers(0, 1)) :]]
    return draw(VALUES)


@pytest.mark.parametrize("name", ["jsonl", "coco", "imagefolder", "img2dataset", "packs"])
@thorough
@given(st.data())
def test_valid_json_of_the_wrong_shape(scratch, name, data):
    original = json.loads(TARGETS[name][1].splitlines()[0])
    run(name, scratch / name, json.dumps(mutated(data.draw, original)).encode())


@thorough
@given(st.lists(st.text("ab ,;\t|\"\n'é", min_size=1), min_size=1, max_size=4), st.sampled_from(",;\t|"))
@example(['" \n;'], ",")
def test_any_captions_survive_a_csv_writer(scratch, captions, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("image", "text"), *(("a.jpg", text) for text in captions)])
    table = read_table(write_files(scratch, {"round.csv": out.getvalue()}) / "round.csv", ["image"])
    assert {name: table[name].cells.tolist() for name in table.names} == {
        "image": ["a.jpg"] * len(captions),
        "text": [text.strip() for text in captions],
    }


@thorough
@given(st.text('[]{}"\\a'), st.integers(95, 105))
def test_the_nesting_scan_agrees_with_the_truth(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    assert _nests_too_deep(json.dumps(value)) == (depth > 100)


@pytest.mark.parametrize("path", sorted((DATA / "fuzz").glob("*")), ids=lambda path: path.name)
def test_what_fuzzing_found(scratch, path):
    name = path.name.partition("-")[0]
    run(name, scratch / name, path.read_bytes())
