"""Runs release 3695c95 from the git history. Today's code must give what it gave, and open what it stored."""

import pickle
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests import profiles
from tests.helpers import DATA, ROOT, encoded, exif, json_lines, npy, picture, run_python, write_files
from tests.released import scenarios
from tests.shards import write_parquet, write_tars

RELEASE = "3695c95"


def write_datasets(root):
    sizes = [(96, 64), (64, 100), (80, 80), (301, 200), (130, 170)] * 3
    files = {}
    for n, size in enumerate(sizes):
        jpeg = encoded(picture(*size, seed=n, grain=20), quality=90, subsampling=n % 3, exif=exif(1 + n % 8))
        files[f"photos/{n}.jpg"] = jpeg[:-300] if n == 5 else jpeg
        files[f"photos/{n}.txt"] = f"photo {n}, red, blue, green\ncafé {n}, near, far\n"
        if n < 5:
            files.update({f"kohya/{2 + n % 2}_{['fox', 'owl'][n % 2]}/{n}.jpg": jpeg})
            files.update({f"latents/{name}_768px/{n}.npy": npy(np.full((4, 2, 2), n, "f")) for name in ("v1", "xl")})
    image, wide = picture(90, 70, grain=20), profiles.rgb_profile(profiles.DISPLAY_P3)
    clear = image.copy()
    clear.putalpha(picture(90, 70, 1, 20).convert("L"))
    formats = {
        "progressive.jpg": encoded(image, progressive=True),
        "grey.jpg": encoded(image.convert("L"), icc_profile=profiles.linear_grey_profile()),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "wide.jpg": encoded(image, icc_profile=wide),
        "clear.png": encoded(clear, "PNG", icc_profile=wide, exif=exif(6)),
        "palette.png": encoded(image.quantize(), "PNG", transparency=3),
        "rgb.png": encoded(image, "PNG"),
        "lossy.webp": encoded(clear, "WEBP"),
        "plain.bmp": encoded(image, "BMP"),
    }
    for name, data in formats.items():
        files.update({f"formats/{name}": data, f"formats/{Path(name).stem}.txt": name})
    pair = {"source": "formats/rgb.png", "mask": "formats/palette.png", "caption": ["an edit", "a change"]}
    targets = ["progressive.jpg", "wide.jpg", "lossy.webp", "grey.jpg", "plain.bmp"]
    tim = [{"image_file": f"photos/{n}.jpg", "bucket": "64x32", "captions": ["a", "b", "c"]} for n in range(4)]
    files["pairs.jsonl"] = json_lines(*[{**pair, "target": f"formats/{name}"} for name in targets])
    files["set.csv"] = "image;text\n" + "".join(f"photos/{n}.jpg;row {n}\n" for n in range(7))
    write_files(root, {**files, "tim.jsonl": json_lines(*tim), "packs.json": "[[0, 3], [1, 2]]"})
    write_tars(root / "tars", each=5)
    write_parquet(root / "parquet", each=5)
    shutil.copy(DATA / "yttm.model", root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "loaders"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this checkout's history")
    code, root = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "x"], cwd=code, check=True, input=archive.stdout)
    write_datasets(root)
    done = run_python(scenarios.__file__, root, path=[code], cwd=code, XDG_CACHE_HOME=str(root / "home"))
    assert done.returncode == 0, done.stderr[-4000:]
    assert code in Path(pickle.loads((root / "results.pickle").read_bytes())["code"]).parents
    return root


@pytest.fixture(scope="module")
def results(root):
    return pickle.loads((root / "results.pickle").read_bytes())


def stored(root):
    """The release's indexes, headers and cache entries. A cache's own index may gain shortcuts to its entries.

    Saving state adds the record of a set, which the release did not have.
    """
    paths = [path for path in (root / "home").rglob("*") if path.parent != root / "home/text-image-loaders/sets"]
    paths += [*(root / "cache").glob("*.data"), *(root / "cache").glob("*.json")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.is_file()}


@pytest.fixture(autouse=True)
def nothing_is_made_again(own_environment, monkeypatch, root):
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "home"))
    before = stored(root)
    assert {".data", ".npz"} <= {path.suffix for path in before} and any("headers" in path.parts for path in before)
    yield
    assert stored(root) == before


def assert_alike(now, then, exact=False, where=""):
    """Pixels may differ by rounding: 40 dB of their range. All else is exact."""
    assert type(now) is type(then), where
    if isinstance(then, dict):
        assert now.keys() == then.keys(), where
        for name in then:
            assert_alike(now[name], then[name], exact, f"{where}/{name}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for place, (one, other) in enumerate(zip(now, then)):
            assert_alike(one, other, exact, f"{where}/{place}")
    elif isinstance(then, tuple):
        assert (now[0], now[1].shape) == (then[0], then[1].shape), where
        is_pixels = then[1].ndim >= 3 and then[1].size > 256 and "int64" not in then[0] and not exact
        span = 255 if "uint8" in then[0] else 2 if then[1].min() < 0 else 1
        assert np.sqrt(np.mean((now[1] - then[1]) ** 2)) <= is_pixels * span / 100, where
    else:
        assert now == then, where


def run_loader(loader):
    """With the state cut to what version 1 held."""
    run = scenarios.run_loader(loader)
    added = [run["state"].pop(name) for name in ("version", "order", "set")]
    assert added[:2] == [2, 2]
    return {**run, "state": {**run["state"], "version": 1}}


@pytest.mark.parametrize("name", scenarios.LOADERS)
def test_batches_state_and_reports_are_the_releases(root, results, name):
    assert_alike(run_loader(scenarios.LOADERS[name](root)), results[name])


@pytest.mark.parametrize("name", scenarios.DATASETS)
def test_the_drop_ins_items_are_the_releases(root, results, name):
    assert_alike(scenarios.run_dataset(scenarios.DATASETS[name](root)), results[name])


@pytest.mark.parametrize("name", [*scenarios.LOADERS, *scenarios.CACHED])
def test_a_run_that_it_saved_goes_on(root, results, name):
    loader, rest = (
        {**scenarios.LOADERS, **scenarios.CACHED}[name](root),
        results[name]["batches"][scenarios.SAVED_AFTER :],
    )
    loader.load_state_dict(results[name]["state"])
    assert rest
    assert_alike(scenarios.steps(loader, len(rest)), rest)


@pytest.mark.parametrize("name", ["no profiles", "repeats", "filtered tars", "parquet"])
def test_a_run_that_it_saved_continues_under_other_settings(root, results, name, monkeypatch):
    def keys(batches):
        return Counter(key for batch in batches for key in batch["key"])

    make = scenarios.make
    monkeypatch.setattr(scenarios, "make", lambda source, *_, **__: make(source, 5, image_size=16))
    loader = scenarios.LOADERS[name](root)
    whole, seen = keys(loader), keys(results[name]["batches"][: scenarios.SAVED_AFTER])
    loader.load_state_dict(results[name]["state"], on_change="continue")
    assert keys(loader) == whole - seen


@pytest.mark.parametrize("name", scenarios.CACHED)
def test_its_caches_serve_every_sample(root, results, name):
    scenarios.encoded_rows.clear()
    loader = scenarios.CACHED[name](root)
    # A crop from a cached copy is resized anew.
    assert_alike(run_loader(loader), results[name], exact=name != "copies")
    assert not loader.stats.decode and loader.stats.cached == loader.stats.samples > 0
    assert not loader.stats.kept and sum(scenarios.encoded_rows) <= 4, "an encoder may only try its made-up row, twice"
