"""Datasets as people publish them. Each rule is tried in every layout that it can apply to."""

import io
import json
import os
import tarfile
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from loaders import Captions, ErrorBudget, Shards, Source, Split
from loaders.errors import DatasetError
from tests import profiles
from tests.helpers import LENIENT, encoded, json_lines, picture, write_files
from tests.sets import make
from tests.shards import jpeg, tar_bytes
from tests.sources.test_refusals import offered

JPEG = jpeg(2)
LAYOUTS = ("sidecar", "json", "imagefolder", "csv", "tars", "parquet", "records")


def write(layout, folder, captions, **columns):
    """Writes a dataset in a layout, and returns the arguments of `Source` for it.

    `captions` are by the image's path. Shards lie in the folders that their samples would.
    """
    rows = [{"file_name": path, "text": text} for path, text in captions.items()]
    rows = [{**row, **{name: cells[n] for name, cells in columns.items()}} for n, row in enumerate(rows)]
    files = {} if layout in ("tars", "parquet") else dict.fromkeys(captions, JPEG)
    for number, row in enumerate(rows):
        stem = row["file_name"][:-4]
        shard = os.path.join(os.path.dirname(row["file_name"]), f"{number:03d}")
        if layout == "sidecar":
            files[f"{stem}.txt"] = row["text"]
        elif layout == "json":
            files[f"{stem}.json"] = json.dumps({"Caption": row["text"]})
        elif layout == "tars":
            files[f"{shard}.tar"] = tar_bytes({f"{stem}.jpg": JPEG, f"{stem}.json": json.dumps(row)})
        elif layout == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"image": JPEG, **row}]), out := io.BytesIO())
            files[f"{shard}.parquet"] = out.getvalue()
    if layout == "imagefolder":
        files["metadata.jsonl"] = json_lines(*rows)
    elif layout == "csv":
        files["list.csv"] = "".join(
            ",".join(f'"{cell}"' for cell in row) + "\n" for row in [rows[0], *map(dict.values, rows)]
        )
    write_files(folder, files)
    return {"path": rows, "root": folder} if layout == "records" else {"path": folder}


def captions_of(path, captions=None, errors=ErrorBudget(), **settings):
    loader = make(Source(path, **settings), 99, image_size=4, workers=0, captions=captions, errors=errors)
    return sorted(text for batch in loader for text in batch["caption"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "used, others, words",
    [
        (["train", "train/x"], ["val", "test/x"], "only the training split"),
        (["images/Train2017"], ["images/val2017", "images/holdout"], "only the training split"),
        (["birds_train", "trainA"], ["birds_test", "testA"], "only the training split"),
        (["steam train", "test tube", "cat"], [], None),
        (["train", "bus"], [], None),
        (["photos"], ["test"], "only the training split"),
    ],
)
def test_one_rule_for_splits(tmp_path, caplog, layout, used, others, words):
    caplog.set_level("INFO", "loaders")
    source = write(layout, tmp_path, {f"{folder}/1.jpg": folder for folder in used + others})
    assert captions_of(**source) == sorted(used)
    assert (words in caplog.text) if words else ("split" not in caplog.text.replace(str(tmp_path), ""))
    assert captions_of(**source, held_out=True) == sorted(used + others)


@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_a_split_column(tmp_path, layout):
    splits = ["train", "val", "test", "restval"]
    source = write(layout, tmp_path, {f"{n}.jpg": name for n, name in enumerate(splits)}, split=splits)
    assert captions_of(**source) == ["restval", "train"]
    assert captions_of(**source, where={"split": "val"}) == ["val"]
    assert captions_of(**source, held_out=True) == sorted(splits)


NAMES = st.text("abé ü.-_(1", min_size=1, max_size=6).filter(lambda name: name.strip(" .") == name)
TEXTS = st.text("ab é'<>,;|[7", min_size=1, max_size=12).map(lambda text: f"a{text}z")


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.dictionaries(st.tuples(st.sampled_from(["", "x/", "x/y/"]), NAMES).map("".join), TEXTS, min_size=1, max_size=5)
)
def test_every_layout_gives_the_same_captions(tmp_path_factory, captions):
    for layout in LAYOUTS:
        source = write(layout, tmp_path_factory.mktemp("set"), {f"{name}.jpg": text for name, text in captions.items()})
        assert captions_of(**source) == sorted(captions.values()), layout


def test_hugging_faces_named_splits_and_configs(tmp_path):
    names = [f"{config}/{split}-00000-of-00001.tar" for config in ("full", "small") for split in ("train", "hard")]
    write_files(tmp_path, {name: tar_bytes({"0.jpg": JPEG, "0.txt": name[:9]}) for name in names})
    with pytest.raises(DatasetError, match="holds 2 configs") as refusal:
        captions_of(tmp_path)
    paths = [source.path for source in offered(refusal.value)]
    assert list(map(captions_of, paths)) == [["full/trai"], ["small/tra"], ["full/trai", "small/tra"]]
    assert len(captions_of(paths[-1], held_out=True)) == 4


TURNS = [{"from": "human", "value": "<image> What?"}, {"from": "gpt", "value": "a fox"}, {"from": "gpt", "value": "no"}]
KARPATHY = {"filepath": "images", "filename": "a.jpg", "split": "train", "sentences": [{"raw": "a fox", "tokens": []}]}


@pytest.mark.parametrize("from_folder", [False, True])
@pytest.mark.parametrize(
    "name, content",
    [
        ("captions.json", {"a.jpg": "a fox"}),
        ("captions.json", {"images/a.jpg": ["a fox"]}),
        ("meta_cap.json", {"a": {"caption": "a fox", "train_resolution": [8, 8]}}),
        ("prompt.json", '{"image": "images/a.jpg", "prompt": "a fox"}\n{"image": "images/a.jpg", "prompt": NaN}\n'),
        ("chat.json", [{"id": 1, "image": "a.jpg", "conversations": TURNS}]),
        ("dataset_coco.json", {"dataset": "coco", "images": [KARPATHY]}),
        ("frame.json", {"image": {"0": "a.jpg"}, "text": {"0": "a fox"}}),
        ("annotations/list.json", [{"file_name": "a.jpg", "captions": [{"caption": "a fox"}]}]),
        ("metadata.csv", "image,prompt\na.jpg,a fox\n"),
        ("captions.csv", "image,caption\nC:\\Users\\me\\set\\images\\A.JPEG,\"['a fox']\"\n"),
        ("results.csv", "image_name| comment_number| comment\na.jpg| 0| a fox\n"),
        ("captions.txt", "image,caption\na.jpg,a fox\n"),
        ("captions.txt", "# name: caption\n\na.jpg: a fox\n"),
        ("text/Flickr8k.token.txt", "a.jpg#0\ta fox\n"),
    ],
)
def test_a_table_is_read_from_its_folder_as_from_its_file(tmp_path, name, content, from_folder):
    write_files(tmp_path, {"images/a.jpg": JPEG, name: content if isinstance(content, str) else json.dumps(content)})
    assert captions_of(tmp_path if from_folder else tmp_path / name) == ["a fox"]


def test_what_has_two_readings_names_the_setting_that_settles_it(tmp_path):
    two_folders = write_files(tmp_path / "a", {"x/a.jpg": JPEG, "y/a.jpg": JPEG, "t.csv": "image,text\na.jpg,a fox\n"})
    with pytest.raises(DatasetError, match="(?s)any of .*root="):
        captions_of(two_folders / "t.csv")
    assert captions_of(two_folders / "t.csv", root=two_folders / "x") == ["a fox"]
    two_endings = write_files(tmp_path / "b", {"a.jpg": JPEG, "a_en.txt": "a fox", "a_de.txt": "ein Fuchs"})
    with pytest.raises(DatasetError, match="text='{stem}_en.txt'"):
        captions_of(two_endings)
    assert captions_of(two_endings, text="{stem}_en.txt") == ["a fox"]
    unmatched = write_files(
        tmp_path / "c", {**{f"2_fox/{n}.jpg": JPEG for n in "ab"}, "2_fox/1.txt": "x", "2_fox/2.txt": "y"}
    )
    with pytest.raises(DatasetError, match="(?s)none is named after an image.*caption="):
        captions_of(unmatched)
    assert captions_of(unmatched, caption="a fox") == ["a fox"] * 4


@pytest.mark.parametrize("layout", ["imagefolder", "parquet"])
@pytest.mark.parametrize("column", ["license", "source_url"])
def test_a_column_about_the_file_is_no_caption(tmp_path, layout, column):
    row = {"file_name": "a.jpg", column: "CC-BY"} if layout == "imagefolder" else {"image": JPEG, column: "CC-BY"}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row]), tmp_path / ("a.parquet" if "image" in row else "metadata.parquet")
    )
    write_files(tmp_path, {"a.jpg": JPEG} if layout == "imagefolder" else {})
    with pytest.raises(DatasetError, match=f"text={column!r}"):
        captions_of(tmp_path)
    assert captions_of(tmp_path, text=column) == ["CC-BY"]
    if layout == "imagefolder":
        assert captions_of(write_files(tmp_path, {"a.txt": "a fox"})) == ["a fox"]


@pytest.mark.parametrize(
    "files, words",
    [
        (
            {"captions.json": '{"a": "a fox",}'},
            r"captions\.json mentions the images, but.*not valid JSON",
        ),
        ({"a.json": '{"caption": "a fox",}'}, r"a\.json.*not valid JSON"),
    ],
)
def test_captions_that_cannot_be_read_are_named_as_the_cause(tmp_path, files, words):
    with pytest.raises(DatasetError, match=words):
        make(write_files(tmp_path, {"a.jpg": JPEG, **files}))


def test_columns_in_json_of_which_one_is_null(tmp_path):
    write_files(tmp_path, {"a.jpg": JPEG, "t.json": '{"caption": [], "image": null}'})
    with pytest.raises(DatasetError, match=r"t\.json"):
        make(tmp_path / "t.json")


def test_a_json_file_beside_its_image_may_end_in_capitals(tmp_path):
    assert captions_of(write_files(tmp_path, {"a.jpg": JPEG, "a.JSON": '{"caption": "a fox"}'})) == ["a fox"]


def test_boxes_for_detection_are_no_captions(tmp_path):
    write_files(tmp_path, {"images/a.jpg": JPEG, "labels/a.txt": "3 0.5 0.25 0.1 1\n0 0.1 0.1 0.1 0.1\n"})
    with pytest.raises(DatasetError, match="boxes for object detection"):
        captions_of(tmp_path)
    assert captions_of(tmp_path, Captions(missing="empty")) == [""]


@pytest.mark.parametrize("layout", ["sidecar", "tar", "table", "parallel"])
def test_names_that_differ_only_in_their_accents_form(tmp_path, layout):
    apart, joined = (unicodedata.normalize(form, "été") for form in ("NFD", "NFC"))
    files = {f"{apart}.jpg": JPEG, f"{joined}.txt": "summer"}
    settings = {}
    if layout == "tar":
        files = {"0.tar": tar_bytes(files)}
    elif layout == "table":
        files = {f"{apart}/{apart}.jpg": JPEG, "t.csv": f"image,text\n{joined}/{joined}.jpg,summer\n"}
    elif layout == "parallel":
        files = {f"a/{apart}.jpg": JPEG, f"b/{joined}.jpg": JPEG, f"a/{joined}.txt": "summer"}
        settings = {"images": ["a", "b"]}
    assert captions_of(write_files(tmp_path, files), **settings) == ["summer"]


@pytest.mark.parametrize("layout", ["sidecar", "tar", "csv", "json"])
def test_another_encoding_is_refused_and_can_be_named(tmp_path, caplog, layout):
    texts = {"sidecar": "a.txt", "tar": "a.txt", "csv": "t.csv", "json": "captions.json"}
    content = {"csv": "image,text\na.jpg,кошка", "json": '{"a.jpg": "кошка"}'}.get(layout, "кошка")
    files = {"a.jpg": JPEG, texts[layout]: content.encode("cp1251")}
    write_files(tmp_path, {"0.tar": tar_bytes(files)} if layout == "tar" else files)
    assert captions_of(tmp_path, encoding="cp1251") == ["кошка"]
    assert not caplog.text
    with pytest.raises(DatasetError, match=f"{texts[layout]}.*encoding="):
        captions_of(tmp_path)


def test_a_joined_table_has_its_sources_encoding(tmp_path):
    write_files(tmp_path, {"set/a.jpg": JPEG, "t.csv": "key,text\na,猫".encode("gbk")})
    assert captions_of(tmp_path / "set", join=tmp_path / "t.csv", text="text", encoding="gbk") == ["猫"]


def test_joined_csv_files_may_order_their_columns_differently(tmp_path):
    table = "image,caption,licence\na.jpg,a cat,cc0\n\ufeffLicence,image,Caption\ncc0,b.jpg,a dog\n"
    assert captions_of(write_files(tmp_path, {"a.jpg": JPEG, "b.jpg": JPEG, "t.csv": table})) == ["a cat", "a dog"]


def test_a_file_under_several_spellings_stays_on_one_side_of_the_split(tmp_path):
    forms = ("d/{}.jpg", "d//{}.jpg", "d/../d/{}.jpg", f"{tmp_path}/d/{{}}.jpg")
    table = "image,text\n" + "".join(f"{form.format(n)},{n}\n" for n in range(12) for form in forms)
    write_files(tmp_path, {"t.csv": table, **{f"d/{n}.jpg": JPEG for n in range(12)}})
    parts = [
        next(iter(make(tmp_path / "t.csv", 99, split=Split(part, 0.5))))["caption"] for part in ("train", "validation")
    ]
    assert set(parts[0]).isdisjoint(parts[1])
    assert sum(map(len, parts)) == 48


def test_folders_that_link_to_each_other_are_read_once(tmp_path):
    write_files(
        tmp_path, {f"{n}/0.{ending}": each for n in range(12) for ending, each in (("jpg", JPEG), ("txt", str(n)))}
    )
    for one, other in np.ndindex(12, 12):
        (tmp_path / str(one) / f"see {other}").symlink_to(f"../{other}")
    assert captions_of(tmp_path) == sorted(map(str, range(12)))


def test_kohyas_folders(tmp_path, caplog):
    caplog.set_level("INFO", "loaders")
    files = {"img/1000_sks dog/a.jpg": JPEG, "img/2_toy/b.jpg": JPEG, "reg/1_dog/c.jpg": JPEG, "masks/b.png": JPEG}
    write_files(tmp_path, files)
    assert set(captions_of(tmp_path, Captions(trigger="sks"))) == {"sks dog", "sks, toy", "dog"}
    assert captions_of(tmp_path, errors=LENIENT, images="img", masks="masks") == ["toy"] * 2
    assert captions_of(tmp_path / "img" / "2_toy") == ["toy"] * 2
    assert captions_of(write_files(tmp_path / "img" / "2_toy", {"b.txt": "a"})) == ["a"]
    assert "as 2 repeats" in caplog.text


def test_two_images_with_one_caption_file_are_pointed_out(tmp_path, caplog):
    assert captions_of(write_files(tmp_path, {"a.jpg": JPEG, "a.png": JPEG, "a.txt": "a"})) == ["a", "a"]
    assert "such as 'a.txt' for ['a.jpg', 'a.png']" in caplog.text


def test_a_tar_follows_a_folders_rules(tmp_path):
    members = {"a.jpg": JPEG, "a.caption.txt": "a", "x/.git/b.jpg": JPEG, "x/.git/b.txt": "old", "c.txt": "linked"}
    out = io.BytesIO(tar_bytes(members))
    with tarfile.open(fileobj=out, mode="a") as archive:
        link = tarfile.TarInfo("c.jpg")
        link.type = tarfile.LNKTYPE
        link.linkname = "a.jpg"
        archive.addfile(link)
    write_files(tmp_path, {"0.tar": out.getvalue()})
    assert captions_of(tmp_path) == ["a", "linked"]
    own = write_files(tmp_path, {"own.tar": tar_bytes({"0.img": JPEG, "0.cap": "b"})}) / "own.tar"
    assert captions_of(own, images="img", text="cap") == ["b"]


@pytest.mark.parametrize(
    "names, absent",
    [
        (["s-08.tar", "s-09.tar", "s-11.tar"], ["s-10.tar"]),
        (["train-00001-of-00003.tar"], ["train-00000-of-00003.tar", "train-00002-of-00003.tar"]),
        (["20230101.tar", "20230201.tar"], []),
    ],
)
def test_a_gap_among_a_folders_shards(tmp_path, names, absent):
    loader = make(write_files(tmp_path, dict.fromkeys(names, tar_bytes({"0.jpg": JPEG, "0.txt": "a"}))), errors=LENIENT)
    assert [path for path, reason in loader.skipped if "gap" in reason] == absent


@pytest.mark.parametrize("is_hole", [False, True])
def test_zeros_from_an_unfinished_download_are_reported(tmp_path, is_hole):
    data = bytearray(tar_bytes({f"{n}.{end}": each for n in range(40) for end, each in (("jpg", JPEG), ("txt", "a"))}))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        offsets = [info.offset for info in archive]
    cut = slice(offsets[20], offsets[40] if is_hole else len(data))
    data[cut] = bytes(cut.stop - cut.start)
    loader = make(write_files(tmp_path, {"0.tar": bytes(data)}), errors=LENIENT)
    assert loader.sources[0].samples == (30 if is_hole else 10)
    assert "are zeros" in loader.skipped[0].reason


def test_patterns_under_a_folder_with_brackets_and_vast_ones(tmp_path, monkeypatch):
    write_files(tmp_path, {f"{name}/0.tar": tar_bytes({"0.jpg": JPEG, "0.txt": name}) for name in ("set[2]", "set2")})
    monkeypatch.chdir(tmp_path / "set[2]")
    assert captions_of("*.tar") == captions_of("{0..0}.tar") == ["set[2]"]
    with pytest.raises(DatasetError, match="limit of 1,000,000 shards"):
        captions_of("{0..9999}/{0..9999}.tar")


def test_a_recaptioned_copy_of_a_shard_gets_its_own_index(tmp_path):
    for name in ("old", "new"):
        members = {
            f"{n}.{end}": each for n in range(99) for end, each in (("jpg", JPEG), ("txt", name if n == 37 else "a"))
        }
        os.utime(write_files(tmp_path / name, {"0.tar": tar_bytes(members)}) / "0.tar", (9, 9))
        assert captions_of(tmp_path / name, shards=Shards(index=tmp_path / "index"))[-1] == name


@pytest.mark.parametrize("in_tar", [False, True])
def test_a_resized_copy_is_conditioned_on_its_originals_size(tmp_path, in_tar):
    record = json.dumps({"width": 64, "height": 48, "original_width": 2048, "original_height": 1536})
    files = {"000000001.jpg": jpeg(0), "000000001.txt": "a", "000000001.json": record}
    write_files(tmp_path / "00000", {"0.tar": tar_bytes(files)} if in_tar else files)
    (batch,) = make(tmp_path, image_size=24)
    assert (batch["original_size"].tolist(), batch["crop_offset"].tolist()) == ([[1536, 2048]], [[0, 4]])


def pixels_of(data, as_mask=False):
    """Returns what a batch holds for a picture's bytes."""
    record = {"image": encoded(picture(32, 32)) if as_mask else data, "mask": data, "text": "a"}
    (batch,) = make(Source([record], masks="mask" if as_mask else None), image_size=32)
    return batch["mask" if as_mask else "image"][0].numpy()


RIGHT = np.tile(np.arange(32) >= 16, (32, 1))


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(RIGHT.astype(np.uint8)),
        Image.fromarray(RIGHT.astype(np.uint16)),
        Image.fromarray(np.dstack([RIGHT.astype(np.uint8)] * 3)),
        Image.fromarray(np.dstack([RIGHT * np.uint8(level) for level in (0, 0, 0, 255)])),
    ],
)
def test_a_faint_mask_counts_in_full(routines, mask):
    assert (pixels_of(encoded(mask, "PNG"), as_mask=True) == RIGHT * 255).all()


@pytest.mark.parametrize(
    "low, high, dtype, levels",
    [
        (1, 9, np.float32, (0, 255)),
        (-3, 0, np.float32, (0, 255)),
        (0, 200, np.int32, (0, 200)),
        (0, 10**6, np.int32, (0, 255)),
    ],
)
def test_deep_pixels_keep_their_contrast_and_are_named(caplog, low, high, dtype, levels):
    pixels = pixels_of(encoded(Image.fromarray(np.where(RIGHT, high, low).astype(dtype)), "TIFF"))
    assert (pixels.min(), pixels.max()) == levels
    assert "'0': its values have no fixed range" in caplog.text


def test_a_png_with_megabytes_of_text_and_profile(routines):
    profile = profiles.rgb_profile(profiles.ADOBE_RGB)
    info = PngImagePlugin.PngInfo()
    info.add_text("a", "a" * 3_000_000, zip=True)
    info.add_itxt("b", "b" * 3_000_000, zip=True)
    plain = pixels_of(encoded(picture(32, 32), "PNG", icc_profile=profile))
    assert (
        pixels_of(encoded(picture(32, 32), "PNG", pnginfo=info, icc_profile=profile + bytes(2 << 20))) == plain
    ).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_lacks_only_its_end_marker(routines, mode, options):
    data = encoded(picture(32, 32, grain=2).convert(mode), **options)
    assert (pixels_of(data[:-2]) == pixels_of(data)).all()
    last_scan = data.rindex(b"\xff\xda")
    for lossy in (data[:-12], data[:last_scan], data[:-40] + bytes(400)):
        with pytest.raises(DatasetError, match="damaged"):
            pixels_of(lossy)


@pytest.mark.parametrize(
    "text, rules, expected",
    [
        (json.dumps({"scene": "a harbour"}, indent=2), {}, {'{ "scene": "a harbour" }'}),
        ("## Scene\n\nA harbour at dawn.", {}, {"## Scene A harbour at dawn."}),
        ("## Scene\n\nA harbour at dawn.", {"lines": "first"}, {"## Scene"}),
        ("a harbour at dawn\na green boat", {}, {"a harbour at dawn", "a green boat"}),
    ],
)
def test_one_text_of_several_lines_stays_whole(tmp_path, caplog, text, rules, expected):
    write_files(tmp_path, {"a.jpg": JPEG, "a.txt": text})
    assert set(captions_of(tmp_path, Captions(**rules), repeats=30)) == expected
    assert not caplog.text


def test_kohyas_separator_is_pointed_out(tmp_path, caplog):
    captions_of(write_files(tmp_path, {"a.jpg": JPEG, "a.txt": "sks, dog ||| snow"}))
    assert ['keep_separator="|||"' in message and "a.txt" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("name, content", [("a.txt", "кошка"), ("set.csv", "image,caption\na.jpg,кошка\n")])
@pytest.mark.parametrize("encoding", [None, "utf-32"])
def test_utf_32_is_not_taken_for_utf_16(tmp_path, name, content, encoding):
    write_files(tmp_path, {"a.jpg": JPEG, name: content.encode("utf-32")})
    assert captions_of(tmp_path, encoding=encoding) == ["кошка"]
