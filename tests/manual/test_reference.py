"""Every public name has a docstring with its arguments and an example that runs, and is in the reference."""

import importlib
import inspect
import re
import textwrap

import numpy as np
import pytest

from loaders.fields.stats import Stats
from tests.helpers import ROOT, encoded, json_lines, npy, picture, run_python, write_files, write_pairs
from tests.shards import tar_bytes
from tests.test_interface import MODULES, RESULTS, documented_attributes
from tools import reference

NEEDS_TOOLING = re.compile(r"^(from|import) (accelerate|datasets|diffusers|transformers)\b", re.MULTILINE)
PRIVATE_WORDS = re.compile(r"\b(lane|quota|shelf|shelves|stand-in|slot|portion)s?\b", re.IGNORECASE)


def public_names():
    """What several modules export is listed under the first."""
    found = {"loaders.fields.stats.Stats": Stats}  # Users meet it as `loader.stats`.
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if (value := getattr(module, name)) not in found.values():
                found[f"{module.__name__}.{name}"] = value
    for path, value in list(found.items()):
        if inspect.isclass(value):
            found.update({f"{path}.{name}": member for name, member in reference.members(value).items()})
    return found


PUBLIC = public_names()


def docstring(path):
    return inspect.cleandoc(PUBLIC[path].__doc__ or "")


def section(path, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", docstring(path) + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def example(path):
    return "".join(re.findall(r"^```python\n(.*?)^```", section(path, "Example"), re.MULTILINE | re.DOTALL))


def arguments(value):
    function = value.__init__ if inspect.isclass(value) else value
    return inspect.signature(function).parameters.keys() - {"self"} if inspect.isfunction(function) else set()


@pytest.mark.parametrize("path", PUBLIC)
def test_the_docstring_is_complete(path):
    assert docstring(path).split("\n\n")[0].endswith("."), "it opens with a sentence"
    assert not PRIVATE_WORDS.findall(docstring(path))

    if PUBLIC[path] is Stats:  # Users only read its fields.
        assert arguments(Stats) <= set(re.findall(r"\w+", docstring(path)))
    elif PUBLIC[path] in RESULTS:
        attributes = documented_attributes(PUBLIC[path])
        assert attributes
        assert attributes == list(getattr(PUBLIC[path], "_fields", attributes))
    else:
        assert set(re.findall(r"^(\w+): \S", section(path, "Args"), re.MULTILINE)) == arguments(PUBLIC[path])

    owner, _, name = path.rpartition(".")
    if owner in PUBLIC:  # A method may be shown in its class's example instead.
        assert re.search(rf"\.{name}\b", example(path) or example(owner)), "an example uses it"
    else:
        assert (".stats" if PUBLIC[path] is Stats else name) in example(path), "its example uses it"


@pytest.fixture
def among_datasets(tmp_path, monkeypatch):
    """What the examples name. `photos/` has a damaged picture and one with no caption."""
    write_pairs(tmp_path / "photos", 16, damaged=[15])
    for name in ("dog", "masked", "animals/cat", "animals/owl"):
        write_pairs(tmp_path / name, 2)
    large = encoded(picture(256, 300))
    small = encoded(picture(40, 48))
    photos = [f"{number:03d}.jpg" for number in range(4)]
    files = {
        "photos/uncaptioned.jpg": small,
        "masked/000-mask.png": encoded(picture(40, 48), "PNG"),
        "shards/0.tar": tar_bytes({"a.jpg": large, "a.txt": "a fox", "b.jpg": small, "b.txt": "an owl"}),
        "scored.jsonl": json_lines(
            *[{"image": f"photos/{name}", "caption": "a fox", "score": 3.5 + n} for n, name in enumerate(photos)]
        ),
        "edits.jsonl": json_lines(
            *[{"caption": "add a hat", "source": f"photos/{name}", "target": "dog/000.jpg"} for name in photos]
        ),
        "records.jsonl": json_lines(
            *[{"image_file": name, "captions": ["a fox"], "bucket": "256-200x330"} for name in photos]
        ),
        **{f"curves/{n:03d}.dat": "0.5\n" * (2 + n % 2) for n in range(4)},
        **{f"curves/{n:03d}.txt": "a flat curve" for n in range(4)},
        "batches.json": "[[0, 1], [2, 3]]",
        "bpe.model": (ROOT / "tokenizers/captions-1024.model").read_bytes(),
        **{f"latents/{name}_768px/0.npy": npy(np.ones((4, 2, 2), "f")) for name in ("v1", "xl")},
    }
    monkeypatch.chdir(write_files(tmp_path, files))


def examples():
    for path in filter(example, PUBLIC):
        yield pytest.param(path, marks=[pytest.mark.tooling] if NEEDS_TOOLING.search(example(path)) else [])


@pytest.mark.parametrize("path", list(examples()))
def test_the_example_runs(path, among_datasets, capsys):
    exec(compile(example(path), path, "exec"), {"__name__": "__main__"})
    if "print(error)" in example(path):
        assert capsys.readouterr().out, "the error that it shows was raised"


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


def test_the_reference_has_the_public_names_and_no_others():
    headings = re.findall(r"^###+ `([\w.]+)`", reference.page(), re.MULTILINE)
    assert sorted(headings) == sorted(re.sub(r"^([a-z_]+\.)+", "", path) for path in PUBLIC)


@pytest.mark.tooling
def test_the_built_site_loads_nothing_from_elsewhere(tmp_path):
    pytest.importorskip("mkdocs")
    done = run_python("-m", "mkdocs", "build", "--site-dir", tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "reference.html").read_text(encoding="utf-8")
    assert not re.findall(r'<(?:link|script|img)\b[^>]*"(?:https?:)?//[^>]*>', page)
