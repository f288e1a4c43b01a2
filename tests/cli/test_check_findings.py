"""What `check` says of the newer kinds of source, and of all that would trip a run."""

import json
import sys
import textwrap
import types

import numpy as np
import pytest
from PIL import Image

from loaders import Cache, Captions, Crop, Encoder, GeneratedData, Loader, Picture, Source, Split
from loaders.cli.main import main
from loaders.sources.prose import looks_cut_up
from loaders.tokenizers import encoder as text_encoder
from tests.cli.test_check import assert_adds_up, check, paths
from tests.helpers import DATA, clip, encoded, json_lines, npy, picture, write_files
from tests.shards import tar_bytes, write_parquet, write_tars

PROSE = (
    "A red fox stands in deep snow at the edge of a birch wood, with one paw raised and its ears turned toward "
    "something under the drift that only it can hear."
)


def png(seed, width=64, height=64):
    return encoded(picture(width, height, seed), "PNG")


def pairs(*stems, first=0):
    return {
        name: content
        for seed, stem in enumerate(stems, first)
        for name, content in ((f"{stem}.png", png(seed)), (f"{stem}.txt", f"photo {seed}"))
    }


def entries(report):
    return {entry.pop("name"): entry for entry in map(dict, report["entries"])}


def findings(report):
    return [(action["finding"], action["count"]) for action in report["actions"] if action["severity"] != "note"]


@pytest.fixture(autouse=True)
def merges_are_read_once(monkeypatch):
    monkeypatch.setattr(text_encoder, "SimpleTokenizer", clip)


@pytest.fixture
def check_loader(capsys, monkeypatch):
    def check_loader(make, *flags):
        monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(make=make))
        return check(capsys, "--loader", "mine:make", *flags)

    return check_loader


def write_stored_set(folder):
    files = {**pairs("a", "b"), "copy.png": png(0), "copy.txt": "one two three four five", "lone.png": png(5)}
    return write_files(folder, {**files, "c.png": png(6, 96, 32), "c.txt": "wide", "d.png": "", "d.txt": "none"})


STORED_FLAGS = ("--image-size", 32, "--text-len", 4, "--batch-size", 2, "--buckets")


def holds(now, then):
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_field_of_a_stored_report_is_still_there(tmp_path, capsys, version):
    _, report = check(capsys, write_stored_set(tmp_path), *STORED_FLAGS)
    stored = json.loads((DATA / f"check-v{version}.json").read_text().replace("DATASET", str(tmp_path)))
    assert (stored.pop("version"), report.pop("version")) == (version, 3)
    assert [name for name in stored if not holds(report[name], stored[name])] == []
    assert version < 3 or report.keys() == stored.keys()


def test_columns_a_join_and_a_limit(tmp_path, capsys):
    write_files(tmp_path / "set", pairs("cat/0", "cat/1", "dog/2", "dog/3"))
    table = "stem,score,kind\n" + "".join(f"{n},{n + 0.5},猫\n" for n in range(4))
    write_files(tmp_path, {"scores.csv": table.encode("gbk"), "set/cat/0.txt": "一只猫".encode("gbk")})
    flags = ["--key", "stem", "--join", tmp_path / "scores.csv", "--encoding", "gbk", "--limit", 3]
    flags += ["--tokenizer", "simple"]
    flags += ["--columns", "label", "--columns", "score", "--columns", "kind", "--html", tmp_path / "a.html"]
    code, report = check(capsys, tmp_path / "set", *flags, "--strict")
    assert_adds_up(report, 8)
    assert (code, report["samples"], report["actions"]) == (0, 3, [])
    assert report["skipped_by_reason"] == {"samples that the filters leave out": 2}
    found = entries(report)
    assert found["label"] == {"shape": [], "dtype": "int64", "classes": {"cat": 2, "dog": 1}}
    assert found["score"] == {"shape": [], "dtype": "float32", "range": [0.5, 2.5]}
    assert (found["kind"]["classes"], found["tokens"]["shape"]) == ({"猫": 3}, [77])
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "cat (2), dog (1)" in page
    assert "0.5 to 2.5" in page
    assert "score: 1.5" in page
    assert "一只猫" in page


def test_one_caption_for_all(tmp_path, capsys):
    write_files(tmp_path, {"0.png": png(0), "1.png": png(1)})
    code, report = check(capsys, tmp_path, "--caption", "a photo of number {stem}", "--strict", "--tokenizer=simple")
    assert (code, report["caption_lengths"]) == (0, [{"tokens": 5, "captions": 2}])


@pytest.mark.parametrize("write", [write_tars, write_parquet])
def test_a_filter_on_shards_is_no_warning(tmp_path, check_loader, write):
    source = Source(write(tmp_path, 2, 3), columns=["score"], where={"score": (2, None)})
    code, report = check_loader(lambda: Loader(source, 2, image_size=16), "--strict", "--tiny", 8)
    assert_adds_up(report, 8)
    assert (code, report["samples"], report["skipped"], entries(report)["score"]["range"]) == (0, 4, 2, [2, 5])
    assert (report["text_len"], report["caption_lengths"]) == (None, [])


def test_a_kohya_config_is_checked_subset_by_subset(tmp_path, capsys):
    config = "[[datasets]]\nresolution = 32\n[[datasets.subsets]]\nimage_dir = 'own'\nnum_repeats = 2\n"
    config += "[[datasets.subsets]]\nimage_dir = 'reg'\nis_reg = true\n"
    files = {**pairs("own/a", "own/b", "reg/a"), **pairs("reg/b"), "reg/c.png": png(7)[:-40], "set.toml": config}
    code, report = check(capsys, write_files(tmp_path, files) / "set.toml", "--html", tmp_path / "a.html")
    assert_adds_up(report, 9)
    assert (code, [source["samples"] for source in report["sources"]]) == (1, [2, 2])
    assert paths(report["damaged"]) == [f"{tmp_path}/reg/c.png"]
    assert report["duplicates"] == [[f"{tmp_path}/own/a.png", f"{tmp_path}/reg/b.png"]]
    assert entries(report)["is_reg"]["classes"] == {"false": 2, "true": 2}


def test_a_copy_is_found_across_a_folder_a_tar_and_records(tmp_path, check_loader):
    write_files(tmp_path, {**pairs("loose/a", "loose/b"), "0.tar": tar_bytes(pairs("c"))})
    cells = [png(0), picture(64, 64, 9), np.asarray(picture(64, 64, 8)), png(3)[:200]]
    sources = [tmp_path / "loose", tmp_path / "0.tar", Source([{"image": cell, "text": "a"} for cell in cells])]
    code, report = check_loader(lambda: Loader(sources, 2, image_size=16), "--deep", "--html", tmp_path / "a.html")
    assert_adds_up(report, 10)
    assert (code, report["layout"], report["samples"]) == (1, "sidecar, webdataset, records", 6)
    assert report["duplicates"] == [[f"{tmp_path}/0.tar/c.png", f"{tmp_path}/loose/a.png", "<list of 4 records>, '0'"]]
    assert paths(report["damaged"]) == ["<list of 4 records>, '3'"]


def test_pictures_at_their_own_size_are_not_taken_for_latents(check_loader):
    records = [{"image": picture(64, 64, seed), "text": "a"} for seed in (0, 1, 0)]
    _, report = check_loader(lambda: Loader(Source(records), 2, image_size=None))
    assert report["latents"] is False
    assert report["duplicates"] == [["0", "2"]]


@pytest.mark.tooling
def test_a_saved_dataset(tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    columns = {"image": [{"bytes": png(n % 2), "path": None} for n in range(3)], "label": [0, 1, 0]}
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path / "set")
    code, report = check(capsys, tmp_path / "set", "--columns", "label", "--deep", "--html", tmp_path / "a.html")
    assert (code, report["samples"], report["duplicates"]) == (0, 3, [["0", "2"]])
    assert entries(report)["label"]["classes"] == {"cat": 2, "dog": 1}


def test_optional_and_unaligned_pictures(tmp_path, check_loader):
    clear = picture(64, 64, 3).convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 32, 64))
    files = {**pairs("a", "b", "c", "d"), "d.png": encoded(clear, "PNG"), "a-m.png": png(7), "b-m.png": png(8)}
    write_files(tmp_path / "set", {**files, "a_ref1.png": png(4, 96, 32), "a_ref2.png": png(5), "c_ref1.png": png(6)})
    refs = Picture("{stem}_ref*.png", aligned=False, optional=True, size=16)
    masks = {"painted": Picture("{stem}-m.png", optional=True), "alpha": Picture(channel="alpha", optional=True)}
    source = Source(tmp_path / "set", {"image": Picture(), "refs": refs}, masks)

    def make():
        return Loader(source, 4, image_size=16, dtype="bfloat16", value_range=(-1, 1))

    code, report = check_loader(make, "--html", tmp_path / "a.html", "--strict")
    assert_adds_up(report, 13)
    found = entries(report)
    assert (code, found["refs"]) == (0, {"shape": None, "dtype": "list", "present": 0.5})
    assert found["painted"] == {"shape": [1, 16, 16], "dtype": "bfloat16", "present": 0.5}
    assert found["alpha"]["present"] == 0.25
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert page.count('alt="refs"') == 3
    assert "25.0% of the samples have it" in page
    write_files(tmp_path / "set", {"a_ref2.png": "no picture"})
    assert paths(check_loader(make)[1]["damaged"]) == ["a_ref2.png"]


def test_latents_in_shards_and_beside_pictures(tmp_path, capsys):
    latents = {f"{n}.npy": npy(np.full((4, 2, 2), value, np.float32)) for n, value in enumerate([1, 2, np.nan])}
    write_files(tmp_path, {"0.tar": tar_bytes({**latents, **pairs(0, 1, 2)})})
    write_files(tmp_path / "loose", {**latents, **pairs(0, 1, 2)})
    for arguments, is_alone in (
        ([tmp_path / "0.tar", "--latents", "npy"], True),
        ([tmp_path / "0.tar", "--latents", "npy", "--images", "png"], False),
        ([tmp_path / "loose", "--latents", "{stem}.npy"], False),
    ):
        code, report = check(capsys, *arguments, "--deep", "--html", tmp_path / "a.html")
        assert (code, report["latents"], report["samples"]) == (1, is_alone, 2)
        assert [path[-5:] for path in paths(report["damaged"])] == ["2.npy"]
        assert entries(report)["latent"] == {"shape": [4, 2, 2], "dtype": "float32"}


def test_a_users_loader_runs_no_encoder_and_writes_no_cache(tmp_path, check_loader):
    write_files(tmp_path / "set", pairs("a", "b"))
    calls = []
    encoder = Encoder(calls.append, "mine")
    for cache in (Cache(tmp_path / "cache"), Cache(tmp_path / "cache", latents=encoder, embeddings=encoder)):
        code, _ = check_loader(
            lambda cache=cache: Loader(tmp_path / "set", 2, image_size=16, tokenizer="simple", cache=cache),
            *("--deep", "--html", tmp_path / "a.html"),
        )
        assert (code, calls, (tmp_path / "cache").exists()) == (0, [], False)
    assert Loader(tmp_path / "set", 2, image_size=16, cache=tmp_path / "cache").prepare().made == 2


def test_each_tokenizer_measures_its_own_final_text(tmp_path, check_loader):
    write_files(tmp_path, pairs("a"))
    for truncate in (True, False):
        rules = Captions(truncate=truncate, function=lambda text, *_: {"one": text, "two": f"{text} and more"})
        settings = {"tokenizer": {"one": "simple", "two": "simple"}, "text_len": {"one": 2, "two": 3}}
        code, report = check_loader(lambda rules=rules, own=settings: Loader(tmp_path, 1, captions=rules, **own))
        (long,) = report["long_captions"]
        assert (long["tokenizer"], long["tokens"], long["limit"], code) == ("two", 4, 3, int(not truncate))
        assert findings(report) == [("long_captions" if truncate else "refused_captions", 1)]
    assert entries(report)["tokens.two"]["shape"] == [3]


@pytest.mark.parametrize(
    "make, flags, words",
    [
        (dict, [], "must return a Loader, not dict"),
        (3, [], "must be a function"),
        (lambda: Loader(GeneratedData(), 2), [], "nothing to check"),
        (dict, ["--limit", "3"], "takes no --limit"),
        (dict, ["photos"], "takes no DATASET"),
        (dict, ["--validation", "5"], "from 0 to 1"),
    ],
)
def test_what_cannot_go_with_loader(capsys, monkeypatch, make, flags, words):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(make=make))
    assert main(["check", "--loader", "mine:make", *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("in_tar", [False, True])
def test_unusable_pairs_show_in_the_headers_and_the_advice_works(tmp_path, capsys, check_loader, in_tar):
    files = {}
    form = "{n}.{place}.png" if in_tar else "{place}/{n}.png"
    for n, size in enumerate([(160, 120), (60, 80), (80, 80)]):
        files[form.format(n=n, place="after")] = png(n, 80, 60)
        files[form.format(n=n, place="before")] = png(n, *size)
    dataset = write_files(tmp_path, {"0.tar": tar_bytes(files)} if in_tar else files)
    after, before = ("after.png", "before.png") if in_tar else ("after", "before")
    code, report = check(capsys, dataset, "--images", after, "--images", before, "--caption", "a", "--tiny", 8)
    assert (code, report["samples"], findings(report)) == (1, 1, [("unusable_pairs", 2)])
    shard = "0.tar/" if in_tar else ""
    assert paths(report["unusable_pairs"]) == [shard + form.format(n=n, place="before") for n in (1, 2)]
    for second, crop in ((Picture(before, aligned=False), Crop()), (before, Crop(stretch=True))):
        source = Source(dataset, {"after": after, "before": second}, caption="a", crop=crop)
        assert check_loader(lambda source=source: Loader(source, 1, image_size=16), "--deep")[1]["samples"] == 3


def test_duplicates_across_a_split(tmp_path, capsys, check_loader):
    names = np.array([f"{n}.png" for n in range(8)])
    held = Split("validation", 0.5).holds(names)
    (trained, also_trained, *_) = names[~held].tolist()
    (held_out, *_) = names[held].tolist()
    write_files(tmp_path, {**pairs(*range(8)), trained: png(20), held_out: png(20)})
    expected = [{"training": [trained], "held_out": [held_out]}]
    assert check(capsys, tmp_path)[1]["split_duplicates"] == []
    assert check(capsys, tmp_path, "--validation", 0.5)[1]["split_duplicates"] == expected
    _, report = check_loader(lambda: Loader(tmp_path, 2, split=Split("train", 0.5)))
    assert (report["split_duplicates"], findings(report)) == (expected, [("split_duplicates", 1)])
    assert report["skipped_by_reason"] == {"in another split": 2 * held.sum()}
    write_files(tmp_path, {held_out: png(21), also_trained: png(20)})
    assert findings(check(capsys, tmp_path, "--validation", 0.5)[1]) == [("duplicates", 1)]


def test_a_held_out_folder_with_a_copy_of_a_training_picture(tmp_path, capsys):
    files = {"train/a.png": png(0), "train/b.png": png(1), "test/c.png": png(1), "test/d.png": png(2)}
    for split, names in (("train", "ab"), ("test", "cd")):
        files[f"{split}/metadata.jsonl"] = json_lines(*({"file_name": f"{name}.png", "text": "a"} for name in names))
    _, report = check(capsys, write_files(tmp_path, files))
    assert report["split_duplicates"] == [{"training": ["train/b.png"], "held_out": ["test/c.png"]}]
    assert (report["held_out"], report["duplicates"]) == ([], [])


def test_held_out_names_in_training(tmp_path, capsys, check_loader):
    write_files(tmp_path, pairs("train/a", "val/b"))
    _, report = check_loader(lambda: Loader(Source(tmp_path, held_out=True), 1))
    assert (report["held_out"], findings(report)) == (["val/b.png"], [("held_out", 1)])
    mix = check_loader(lambda: Loader([tmp_path / "train", tmp_path / "val"], 1))[1]
    assert mix["held_out"] == [f"{tmp_path}/val/b.png"]
    assert check(capsys, tmp_path / "val", "--strict")[0] == 0
    write_files(tmp_path, pairs("test/c", first=2))
    assert check_loader(lambda: Loader([tmp_path / "val", tmp_path / "test"], 1))[1]["held_out"] == []


def test_a_gap_in_the_shards(tmp_path, capsys):
    (write_tars(tmp_path, 3, 1) / "001.tar").unlink()
    _, report = check(capsys, f"{tmp_path}/{{000..002}}.tar", "--tiny", 8)
    assert (report["shard_gaps"], findings(report)) == (["001.tar"], [("shard_gaps", 1)])


def test_masks_that_are_nearly_empty(tmp_path, capsys):
    levels = np.zeros((4, 64, 64), np.uint8)
    levels[:2, :32] = np.array([255, 2])[:, None, None]  # Small numbers are read at full strength.
    levels[2, :4, :4] = 255
    masks = {f"{n}-mask.png": encoded(Image.fromarray(each), "PNG") for n, each in enumerate(levels)}
    write_files(tmp_path, {**pairs(*range(4)), **masks})
    _, report = check(capsys, tmp_path, "--masks", "{stem}-mask.png", "--image-size", 64)
    assert (paths(report["empty_masks"]), findings(report)) == (["2-mask.png", "3-mask.png"], [("empty_masks", 2)])
    assert [each["mean"] for each in report["empty_masks"]] == [pytest.approx(1 / 256), 0]


def test_it_leads_with_what_to_do_the_most_serious_first(tmp_path, capsys):
    files = {**pairs("a", "b"), "a.jpg": encoded(picture(64, 64, 7)), "b.txt": textwrap.fill(PROSE, 60)}
    write_files(tmp_path / "set", {**files, "stray.txt": "a", "lone.png": png(9)})
    _, report = check(capsys, tmp_path / "set", "--lines", "first")
    order = ["image with no caption", "caption_fragments", "shared_captions", "caption used by no image"]
    assert findings(report)[:4] == [(finding, 1) for finding in order]
    assert report["shared_captions"] == [{"path": "a.txt", "pictures": ["a.jpg", "a.png"]}]
    assert check(capsys, tmp_path / "set", "--lines", "all")[1]["caption_fragments"] == []
    main(["check", str(tmp_path / "set"), "--lines", "first", "--html", str(tmp_path / "a.html")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["What to do", "  1. error: pictures with no caption (1), such as lone.png"]
    assert lines[4].strip() == 'Set Captions(lines="all")'
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert page.index("Captions(lines=") < page.index("files found")


@pytest.mark.parametrize(
    "text",
    [
        *(textwrap.fill(PROSE, width) for width in (40, 55, 72, 80, 100)),
        f"{PROSE}\n\nThe background is a grey sky.",
        f"{PROSE} It is winter.\n\nSoft light falls from the left. Shadows are long, blue and slightly out of focus.",
        "# Fox\nA fox in snow.",
        "**Subject:** a fox\n**Style:** photo",
        "The picture shows:\na fox",
        "- a fox\n- snow",
        json.dumps({"caption": "a fox", "tags": ["snow"]}, indent=1),
        json.dumps(["a fox", "snow"], indent=1),
    ],
)
def test_one_text_in_several_lines_looks_cut_up(text):
    assert looks_cut_up(text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        "",
        PROSE,
        "A fox stands in the snow near some trees\na red fox hunting in a snowy field\nThe fox is listening for mice.",
        "a small red fox that is standing in snow\na red fox hunting in a very snowy field",
        f"fox, snow, birch, outdoors, no humans\n{PROSE}",
        f"A fox.\n{PROSE}",
        f"{PROSE} It is winter.\nA fox stands near a birch wood. One paw is raised, and it listens to something below.",
        "{red|grey} fox\n{a|the} fox in {snow|rain}",
        "[photo] a fox\n[sketch] a fox",
        "#fox #snow\n#winter",
    ],
)
def test_alternative_captions_do_not(text):
    assert not looks_cut_up(text.splitlines())
