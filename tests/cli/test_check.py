"""`loaders check`: its account of every file, its exit status and its page."""

import html
import json
import os
import shutil
import sys
import types
from collections import Counter

import numpy as np
import pytest

from loaders import Loader
from loaders.cli.main import main
from loaders.diagnostics.checking.kinds import KINDS
from loaders.diagnostics.checking.subject import Subject
from loaders.errors import DamagedContent
from loaders.printable import printable
from loaders.storage import files as storage
from tests.helpers import DATA, encoded, json_lines, npy, picture, run_python, write_files, write_shapes

JPEG = encoded(picture(80, 80))
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J&amp;"


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    folder = write_shapes(tmp_path_factory.mktemp("messy"), [(128, 128)] * 4 + [(100, 200)] * 3 + [(32, 32)], {1})
    png = bytearray(encoded(picture(128, 128), "PNG"))
    png[2000:2100] = bytes(100)
    files = {
        "inside.png": bytes(png),
        "empty.jpg": "",
        "copy.jpg": (folder / "000.jpg").read_bytes(),
        "blank.jpg": JPEG,
    }
    files.update({"inside.txt": "a", "empty.txt": "a", "copy.txt": "it’s", "blank.txt": " "})
    files.update({"lone.jpg": JPEG, "stray.txt": "a", ".git/a/b": "", ".git/c": "", "notes.md": ""})
    files.update(
        {
            f"{HOSTILE}.jpg": encoded(picture(40, 20)),
            f"{HOSTILE}.txt": f"</td></p><script>alert(2)</script> {'a ' * 80}",
        }
    )
    write_files(folder, files)
    (folder / "broken.jpg").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    return folder


def check(capsys, *arguments):
    code = main(["check", *map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


def paths(entries):
    return sorted(entry["path"] for entry in entries)


def assert_adds_up(report, files):
    assert report["found"] == files == report["used"] + report["skipped"]
    assert report["skipped"] == sum(report["skipped_by_reason"].values()) == len(report["skipped_files"])


@pytest.mark.posix
def test_every_file_is_accounted_for_and_every_problem_is_listed(messy, capsys):
    code, report = check(capsys, messy, "--tokenizer", "simple")
    assert_adds_up(report, 33)
    assert (code, report["ok"], report["layout"], report["samples"], report["used"]) == (1, False, "sidecar", 10, 20)
    assert paths(report["damaged"]) == ["001.jpg", "blank.txt", "broken.jpg", "empty.jpg"]
    assert paths(report["orphans"]) == ["lone.jpg", "stray.txt"]
    assert report["errors"] == 5
    assert report["skipped_by_reason"]["belongs to a skipped sample"] == 3
    assert report["duplicates"] == [["000.jpg", "copy.jpg"]]
    assert paths(report["tiny"]) == ["007.jpg", f"{HOSTILE}.jpg"]
    assert paths(report["long_captions"]) == [f"{HOSTILE}.txt"]


@pytest.mark.posix
def test_deep_decodes_everything_with_a_progress_bar(messy, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["check", str(messy), "--deep", "--json"]) == 1
    out, err = capsys.readouterr()
    assert "inside.png" in paths(json.loads(out)["damaged"])
    assert "decoding:" in err
    assert_adds_up(json.loads(out), 33)


def test_buckets_and_steps_are_the_loaders(tmp_path, capsys):
    write_shapes(tmp_path, [(128, 128)] * 4 + [(32, 32), (100, 200)])
    _, report = check(capsys, tmp_path, "--image-size", 64, "--batch-size", 2, "--buckets")
    assert report["steps_per_epoch"] == len(Loader(tmp_path, 2, image_size=64, buckets=True)) == 4
    wide, square = report["buckets"]
    assert square == {**square, "shape": [64, 64], "samples": 5, "steps": 3, "enlarged": 1, "max_enlargement": 2}
    assert wide["shape"] == [40, 88]
    assert wide["mean_crop_loss"] == pytest.approx(1 - 2 / 2.2)
    (only,) = check(capsys, tmp_path, "--buckets", "false")[1]["buckets"]
    assert (only["samples"], only["max_crop_loss"], only["mean_crop_loss"]) == (6, 0.5, pytest.approx(0.5 / 6))
    assert not any(each["enlarged"] for each in check(capsys, tmp_path, "--no-enlarge")[1]["buckets"])


@pytest.mark.parametrize(
    "flags, settings",
    [
        ([], {}),
        (["--buckets"], {"buckets": True}),
        (["--tokenizer=simple", "--image-size=32"], {"tokenizer": "simple", "image_size": 32}),
        (["--text-len=9"], {"tokenizer": "simple", "text_len": 9}),
    ],
)
def test_it_judges_the_loader_that_the_same_settings_give(tmp_path, capsys, flags, settings):
    loader = Loader(write_shapes(tmp_path, [(128, 128), (100, 200), (200, 100)]), 32, **settings)
    batch = next(iter(loader))
    _, report = check(capsys, tmp_path, *flags)
    assert {tuple(bucket["shape"]): bucket["samples"] for bucket in report["buckets"]} == loader.buckets
    assert {entry["name"] for entry in report["entries"]} == set(batch)
    assert report["text_len"] == (batch["tokens"].shape[1] if "tokens" in batch else None)


def test_the_token_limit_is_the_tokenizers_own(tmp_path, capsys, monkeypatch):
    tokenizer = types.SimpleNamespace(encode=lambda text: [1] * 100, model_max_length=128)
    loading = types.SimpleNamespace(from_pretrained={"long": tokenizer}.get)
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(AutoTokenizer=loading))
    _, report = check(capsys, write_shapes(tmp_path, [(80, 80)]), "--tokenizer=hf:long")
    assert (report["text_len"], report["long_captions"]) == (128, [])


def test_much_cropping_is_a_note_that_buckets_mend(tmp_path, capsys):
    write_shapes(tmp_path, [(128, 128), (100, 200)])
    code, report = check(capsys, tmp_path, "--strict")
    assert code == 0
    assert report["findings"] == [{"kind": "cropped", "path": "001.jpg", "detail": "50% is cut off"}]
    assert "buckets=True" in report["actions"][0]["advice"]
    assert check(capsys, tmp_path, "--buckets")[1]["findings"] == []


@pytest.mark.posix
def test_text_json_and_page_show_the_same_findings(messy, tmp_path, capsys):
    flags = [str(messy), "--tokenizer=simple", "--deep"]
    _, report = check(capsys, *flags)
    main(["check", *flags, "--html", str(tmp_path / "a.html")])
    text = capsys.readouterr().out
    page = html.unescape((tmp_path / "a.html").read_text(encoding="utf-8"))
    counts = Counter(finding["kind"] for finding in report["findings"])
    assert len(counts) == 9
    words = [f"{KINDS[kind].problem.capitalize()} ({count})" for kind, count in counts.items()]
    words += [printable(finding[part]).rstrip() for finding in report["findings"] for part in ("path", "detail")]
    assert [each for each in words if each not in text] == []
    assert [each for each in words if each not in page] == []


def test_a_damaged_file_is_blamed_whatever_its_message_names(tmp_path, capsys, monkeypatch):
    def load(subject, sample):
        raise DamagedContent(f"it is unlike {tmp_path}/000.jpg", (tmp_path / "000.txt").as_posix())

    monkeypatch.setattr(Subject, "load", load)
    _, report = check(capsys, write_shapes(tmp_path, [(80, 80)]), "--deep")
    assert report["damaged"] == [{"path": "000.txt", "reason": f"damaged: it is unlike {tmp_path}/000.jpg"}]


def test_exit_codes(tmp_path, capsys):
    write_shapes(tmp_path, [(80, 80)])
    assert check(capsys, tmp_path, "--strict")[0] == 0
    write_files(tmp_path, {"README.txt": "about"})
    assert (check(capsys, tmp_path)[0], check(capsys, tmp_path, "--strict")[0]) == (0, 1)
    write_files(tmp_path, {"lone.jpg": JPEG})
    assert (check(capsys, tmp_path)[0], check(capsys, tmp_path, "--keep-uncaptioned")[0]) == (1, 0)
    for arguments in (
        ["nowhere"],
        ["--html", tmp_path / "000.txt"],
        ["--html", "no/a.html"],
        ["--dep"],
        ["--tiny", "x"],
    ):
        assert main(["check", *map(str, arguments)]) == 2
        assert capsys.readouterr().err.startswith("error: ")


def test_a_manifest_counts_its_own_folders_and_tells_missing_from_skipped(tmp_path, capsys):
    records = [{"file": name, "words": "a cat"} for name in ("img/a.jpg", "img/a.jpg", "img/gone.jpg", "../out.jpg")]
    files = {"set/img/a.jpg": JPEG, "set/img/b.jpg": JPEG, "set/other/c.jpg": JPEG, "out.jpg": JPEG}
    write_files(tmp_path, {**files, "set/list.jsonl": json_lines(*records)})
    code, report = check(capsys, tmp_path / "set" / "list.jsonl", "--text", "words", "--tokenizer", DATA / "yttm.model")
    assert_adds_up(report, 4)
    assert (code, report["samples"], paths(report["missing"]), paths(report["orphans"])) == (
        1,
        3,
        ["img/gone.jpg"],
        ["img/b.jpg"],
    )


@pytest.mark.parametrize(
    "files, flags, layout, used, epoch",
    [
        (["4_cat/a.jpg", "4_cat/a.npz", "logs/b.txt"], [], "kohya", 1, 4),
        (["4_cat/a.jpg", "4_cat/a.txt"], ["--layout", "sidecar"], "sidecar", 2, 1),
        (["a red car_1.jpg", "multiply.txt", "flip_p.txt"], [], "everydream", 2, 3),
        (["00000/000000001.jpg", "00000/000000001.txt", "00000/000000001.json"], [], "img2dataset", 3, 1),
        (["a/1.jpg", "b/1.jpg", "a/1.txt", "c/1.jpg"], ["--images", "a", "--masks", "b"], "parallel", 3, 1),
        (["a/1.npy", "b/1.npy", "a/2.jpg"], ["--latents", "a", "--latents", "b"], "parallel", 2, 1),
        (["x.jpg", "y.jpg"], ["--layout", "my_layout:only_x"], "custom", 1, 1),
    ],
)
def test_every_layout_adds_up(tmp_path, capsys, monkeypatch, files, flags, layout, used, epoch):
    contents = {"jpg": JPEG, "npy": npy(np.ones((4, 2, 2)))}
    write_files(tmp_path / "set", {name: contents.get(name[-3:], "3") for name in files})
    monkeypatch.chdir(
        write_files(tmp_path, {"my_layout.py": "def only_x(_): yield {'image': 'x.jpg', 'caption': 'x'}"})
    )
    code, report = check(capsys, "set", "--deep", "--html", "page.html", *flags)
    assert_adds_up(report, len(files))
    assert (code, report["layout"], report["used"], report["samples_per_epoch"]) == (0, layout, used, epoch)


def test_deep_finds_bad_latents_and_pairs(tmp_path, capsys):
    write_files(tmp_path, {"a/1.npy": npy(np.full(3, np.nan)), "a/1.jpg": JPEG, "b/1.jpg": encoded(picture(80, 20))})
    for flags, path in ((["--latents", "a"], "a/1.npy"), (["--images", "a", "--images", "b"], "b/1.jpg")):
        code, report = check(capsys, tmp_path, "--deep", "--keep-uncaptioned", "--html", tmp_path / "a.html", *flags)
        assert (code, paths(report["damaged"]), report["used"]) == (1, [path], 0)


def test_an_unreadable_file_is_listed_but_lost_storage_stops_the_check(tmp_path, capsys, monkeypatch):
    def read(path, limit):
        if path.endswith(failing):
            raise PermissionError(13, "Permission denied")
        return real_read(path, limit)

    real_read = storage._read
    failing = "002.txt"
    monkeypatch.setattr(storage, "_read", read)
    monkeypatch.setattr(storage, "RETRY_DELAYS", ())
    assert paths(check(capsys, write_shapes(tmp_path, [(64, 64)] * 20))[1]["damaged"]) == ["002.txt"]
    failing = ".txt"
    assert main(["check", str(tmp_path)]) == 2
    assert "Permission denied" in capsys.readouterr().err


@pytest.mark.posix
def test_the_terminal_report_keeps_names_as_text(messy, tmp_path):
    odd = write_files(shutil.copytree(messy, tmp_path / "odd", symlinks=True), {os.fsdecode(b"caf\xe9.jpg"): JPEG})
    done = run_python(
        "run.py", "check", odd, "--html", tmp_path / "a.html", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0"
    )
    assert done.returncode == 1
    assert done.stderr == f"wrote {tmp_path}/a.html\n"
    assert "34 files found = 20 used + 14 skipped" in done.stdout
    assert "FAILED: 6 errors" in done.stdout
    assert "\x1b" not in done.stdout
    assert "alert(1)>\\x1b[2J" in done.stdout
    assert "caf\\udce9.jpg" in done.stdout


@pytest.mark.tooling
def test_the_page_in_chromium(messy, tmp_path):
    sync_api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    flags = ["--image-size=64", "--buckets", "--tokenizer=simple"]
    main(["check", str(messy), "--html", str(tmp_path / "page.html"), *flags])
    batches = list(Loader(messy, 32, image_size=64, buckets=True))
    events = []
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.on("request", lambda request: events.append(request.url[:5]))
        for event in ("dialog", "console", "pageerror"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto((tmp_path / "page.html").as_uri())
        assert set(events) <= {"file:", "data:"}
        assert events.count("file:") == 1
        text = page.inner_text("body")
        assert "33 files found = 20 used + 13 skipped" in text
        assert "</td></p><script>alert(2)</script>" in text
        assert "<img src=x onerror=alert(1)>\\x1b[2J&amp;.jpg" in text
        assert not page.locator("script, [onerror]").count()

        sizes = page.eval_on_selector_all("img", "all => all.map(each => [each.naturalHeight, each.naturalWidth])")
        assert sizes == [size for batch in batches for size in batch["target_size"].tolist()]
        captions = [caption for batch in batches for caption in batch["caption"]]
        assert page.locator("figcaption p").all_text_contents() == captions
        bars = page.locator("svg").first.locator("rect")
        assert bars.all_text_contents() == ["64×64: 6", "40×88: 4"]
        assert bars.first.bounding_box()["height"] / bars.last.bounding_box()["height"] == pytest.approx(1.5, abs=0.02)
        assert page.locator("rect.flagged").text_content() == ">77: 1"
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
