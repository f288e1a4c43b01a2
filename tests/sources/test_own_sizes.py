"""`image_size=None`: whole pictures, lists of them, and chat rows with any number."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from loaders import Crop, GeneratedData, Loader, Packs, Picture, Source, Split
from loaders.cli.main import main
from loaders.errors import DatasetError, SettingError, StateError
from tests.helpers import (
    assert_resumes_at_every_step,
    encoded,
    epochs,
    exif,
    json_lines,
    picture,
    psnr,
    take,
    valid_rows,
    write_files,
)
from tests.sets import LAYOUTS, Set, sample

COUNT = 12
CHAT_LAYOUTS = ["table", "paths", "records", "parquet", pytest.param("dataset", marks=pytest.mark.tooling)]


def photo(n, k):
    return picture(20 + n, 30 + 4 * k, seed=10 * n + k)


def chat(n):
    """It has no picture, one or two."""
    question = [*[{"type": "image"}] * (n % 3), {"type": "text", "text": f"Question {n}?"}]
    answer = [{"type": "text", "text": "Answer"}, {"type": "text", "text": str(n)}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"n": n, "images": [encoded(photo(n, k), "PNG") for k in range(n % 3)], "messages": messages}


def write_chats(layout, folder, numbers=range(COUNT), damaged=()):
    chats = list(map(chat, numbers))
    for each in (each for each in chats if each["n"] in damaged):
        each["images"][-1] = each["images"][-1][:-300]
    if layout == "records":
        return chats
    if layout == "dataset":
        datasets = pytest.importorskip("datasets")
        return datasets.Dataset.from_list(chats).cast_column("images", datasets.List(datasets.Image()))
    if layout == "parquet":
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(chats)
        for start in range(0, len(chats), 4):
            pyarrow.parquet.write_table(table.slice(start, 4), out := io.BytesIO(), 2)
            write_files(folder, {f"{start}.parquet": out.getvalue()})
        return folder
    for each in chats:
        files = {f"{each['n']}-{k}.png": data for k, data in enumerate(each["images"])}
        write_files(folder, files)
        each["images"] = [name if layout == "table" else str(folder / name) for name in files]
    return chats if layout == "paths" else write_files(folder, {"all.jsonl": json_lines(*chats)}) / "all.jsonl"


@pytest.fixture(scope="module", params=CHAT_LAYOUTS)
def chats(request, tmp_path_factory):
    return write_chats(request.param, tmp_path_factory.mktemp(request.param))


def make(source, batch_size=4, **settings):
    source = source if isinstance(source, Source) else Source(source, columns=["n", "messages"])
    return Loader(source, batch_size, **{"image_size": None, "dtype": "uint8", "workers": 2, **settings})


def numbers(loader):
    return sorted(row["n"] for row in valid_rows(epochs(loader)))


def as_pixels(planes):
    return planes.permute(1, 2, 0).numpy()


def assert_whole(batch):
    for n, pictures, caption in zip(batch["n"].tolist(), batch["image"], batch["caption"]):
        assert len(pictures) == n % 3
        assert caption == f"Answer {n}"
        assert all(np.array_equal(as_pixels(each), photo(n, k)) for k, each in enumerate(pictures))


@pytest.mark.parametrize("settings", [{}, {"processes": True}, {"cache": True}])
def test_each_row_has_all_its_pictures_whole(chats, tmp_path, settled, settings, caplog):
    loader = make(chats, **{**settings, "cache": tmp_path if "cache" in settings else None})
    for _ in range(2):
        batches = list(loader)
        assert len({key for batch in batches for key in batch["key"] if key}) == COUNT
        for batch in batches:
            assert_whole(batch)
    assert (loader.stats.cached >= COUNT) == ("cache" in settings)
    assert not caplog.text


def test_ranks_and_resume(chats):
    halves = [epochs(make(chats, 2, rank=rank, world_size=2)) for rank in range(2)]
    assert [one + other for one, other in zip(*halves)] == epochs(make(chats))
    assert_resumes_at_every_step(make(chats), lambda: make(chats, workers=0), 2)


@pytest.mark.parametrize("key", [None, "n"])
def test_a_row_without_pictures_keeps_its_side_of_a_split_in_any_layout_and_order(chats, tmp_path, key):
    def sides(rows):
        source = Source(rows, columns=["n"], key=key)
        train, held = (numbers(make(source, split=Split(part, 0.5))) for part in ("train", "validation"))
        assert sorted(train + held) == list(range(COUNT))
        return [n for n in held if n % 3 == 0]

    assert 0 < len(sides(chats)) < COUNT // 3
    assert sides(chats) == sides(write_chats("records", tmp_path, range(COUNT)[::-1]))


def test_a_row_without_pictures_can_be_excluded_by_its_key(chats):
    (batch,) = make(chats, COUNT, shuffle=False)
    assert batch["key"][3].startswith("text ")
    assert 3 not in numbers(make(chats, exclude=[batch["key"][3]]))


@pytest.mark.parametrize("layout", ["table", "paths", "parquet"])
def test_an_epoch_continues_after_rows_are_added(tmp_path, layout):
    before = make(write_chats(layout, tmp_path))
    seen = [row["n"] for row in valid_rows(take(before, 2))]
    order = 1 if layout == "parquet" else -1  # Its rows are known by their places in their shards.
    after = make(write_chats(layout, tmp_path, range(COUNT + 4)[::order]), on_change="continue")
    after.load_state_dict(before.state_dict())
    assert sorted(seen + numbers(after)) == list(range(COUNT + 4))


def test_state_notices_another_row_without_pictures(tmp_path):
    state = make(write_chats("table", tmp_path, [1, 3])).state_dict()
    with pytest.raises(StateError, match="rows without pictures"):
        make(write_chats("table", tmp_path, [1, 6])).load_state_dict(state)


@pytest.mark.parametrize("layout", ["table", "records", "parquet"])
def test_any_damaged_picture_costs_its_row(tmp_path, layout):
    loader = make(write_chats(layout, tmp_path, damaged={1, 5}))
    for batch in loader:
        assert_whole(batch)
    assert len(loader.damaged) == 2
    assert set(numbers(loader)) == set(range(COUNT)) - {1, 5}


def test_a_source_of_text_alone_mixes_in(chats, tmp_path):
    sources = [Source(each, columns=["n"], rows=2) for each in (chats, write_chats("records", tmp_path, [30, 33]))]
    for batch in Loader(sources, 4, image_size=None, dtype="uint8"):
        assert_whole(batch)
        assert batch["image"][2:] == [[], []]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_single_pictures_and_masks_in_every_layout(tmp_path, layout, routines):
    data = Set(layout, tmp_path, 6)
    source = data.source(images=Picture(data.places["image"]), masks=Picture(data.places["mask"], optional=True))
    (batch,) = make(source, 6, shuffle=False)
    for n, (image, mask) in enumerate(zip(batch["image"], batch["mask"])):
        assert np.array_equal(as_pixels(image), Image.open(io.BytesIO(sample(n)["image"])))
        assert mask.shape == (1, *image.shape[1:]) if n % 3 else mask is None


@pytest.mark.parametrize("is_cached", [False, True])
def test_pictures_are_upright_and_follow_the_flip_and_the_range(tmp_path, routines, is_cached):
    upright = picture(40, 64, grain=16)
    turned = encoded(upright.transpose(Image.Transpose.ROTATE_90), quality=95, subsampling=0, exif=exif(6))
    source = Source([{"image": turned, "caption": "a"}])
    for _ in range(2):
        cache = tmp_path if is_cached else None
        (batch,) = make(source, dtype="float32", value_range=(0, 255), crop=Crop(flip=1), cache=cache)
        assert psnr(as_pixels(batch["image"][0])[:, ::-1], upright) > 35


def test_a_transform_gets_each_picture_and_decides_its_size(tmp_path):
    chats = write_chats("records", tmp_path, [2])
    (batch,) = make(chats, transform=lambda image: image.reduce(2))
    assert [each.shape for each in batch["image"][0]] == [(3, 15, 11), (3, 17, 11)]
    with pytest.raises(StateError, match="transform was"):
        make(chats).load_state_dict(make(chats, transform=lambda image: image).state_dict())


@pytest.mark.parametrize("layout", ["table", "records"])
def test_an_optional_first_picture_lets_in_rows_that_name_none(tmp_path, layout):
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    files = {"a.png": encoded(photo(0, 0), "PNG")}
    rows = [{"image": "a.png" if layout == "table" else files["a.png"], "conversations": turns}]
    rows.append({"conversations": turns})
    if layout == "table":
        rows = write_files(tmp_path, {**files, "llava.json": json.dumps(rows)}) / "llava.json"
    source = Source(rows, images=Picture("image", optional=True))
    (batch,) = make(source, shuffle=False)
    assert batch["image_present"].tolist() == [True, False]
    assert batch["image"][1] is None
    with pytest.raises(SettingError, match="optional only with image_size=None"):
        make(source, image_size=16)


@pytest.mark.parametrize("layout", CHAT_LAYOUTS)
def test_with_a_size_a_list_of_one_is_that_picture(tmp_path, layout):
    (batch,) = make(write_chats(layout, tmp_path, [1, 4]), image_size=16, shuffle=False)
    assert batch["image"].shape == (2, 3, 16, 16)
    assert batch["caption"] == ["Answer 1", "Answer 4"]


def test_with_a_size_a_longer_list_names_the_remedy(tmp_path):
    with pytest.raises(DatasetError, match="image_size=None"):
        make(write_chats("table", tmp_path), image_size=16)


def test_a_prompts_answer_is_the_caption_and_a_question_alone_is_none():
    question, answer = chat(1)["messages"]
    (batch,) = make(Source([{"images": [], "prompt": [question], "completion": [answer]}]))
    assert batch["caption"] == ["Answer 1"]
    rows = [{"image": chat(1)["images"][0], "messages": turns} for turns in ([question], *[[question, answer]] * 2)]
    assert [reason for _, reason in make(Source(rows)).skipped] == ["image with no caption"]


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"buckets": True}, "buckets cannot apply"),
        ({"packs": Packs(pixels=1000)}, "packs cannot apply"),
        ({"crop": Crop(random=True)}, "any Crop but a flip"),
        ({"device": "ipu"}, "image_size cannot be None"),
    ],
)
def test_what_would_reshape_a_picture_is_refused(folder, poptorch, settings, words):
    with pytest.raises(SettingError, match=words):
        make(Source(folder), **settings)
    with pytest.raises(SettingError, match="has one shape"):
        Loader(GeneratedData(), 1, image_size=None)


def test_check_takes_such_a_loader(tmp_path, monkeypatch, capsys):
    write_chats("table", tmp_path)
    settings = "image_size=None, tokenizer='clip', text_len='longest', collate_fn=len"
    script = f"import loaders\ndef make(): return loaders.Loader('all.jsonl', 4, {settings})"
    monkeypatch.chdir(write_files(tmp_path, {"own_sizes.py": script}))
    assert main(["check", "--loader", "own_sizes:make", "--deep", "--json", "--html", "page.html"]) == 0
    assert json.loads(capsys.readouterr().out)["buckets"] == [{"shape": [], "samples": COUNT, "steps": 3}]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_are_crops_of_the_first_picture_with_draws_of_their_own(tmp_path, layout):
    data = Set(layout, tmp_path, 6)
    views = {"image": Picture(data.places["image"]), "a": Picture(aligned=False), "b": Picture(aligned=False)}
    source = data.source(images={**views, "small": Picture(aligned=False, size=(4, 8))})
    (plain,) = make(source, 6, image_size=16)
    assert plain["a"].equal(plain["image"])
    assert plain["small"].shape == (6, 3, 4, 8)
    for crop in (Crop(scale=(0.2, 1)), Crop(flip=0.5)):
        found = torch.cat(
            [torch.stack([each[name] for name in views], 1) for each in make(source, image_size=16, crop=crop)]
        )
        assert not any(found[:, one].equal(found[:, other]) for one, other in ((0, 1), (0, 2), (1, 2)))


@pytest.mark.parametrize("is_named", [False, True])
def test_rows_without_pictures_change_nothing_about_the_others_keys(is_named):
    def loader(numbers):
        chats = list(map(chat, numbers))
        for each in chats if is_named else ():
            each["images"] = [{"bytes": data, "path": f"{each['n']}.png"} for data in each["images"]]
        return make(chats, on_change="continue")

    before, after = loader(range(COUNT)), loader(range(3, COUNT + 3))
    seen = valid_rows(take(before, 2))
    if not is_named:
        with pytest.raises(StateError, match="no keys but their numbers"):
            after.load_state_dict(before.state_dict())
        return
    assert all(row["key"] == f"{row['n']}.png" for row in seen if row["n"] % 3)
    after.load_state_dict(before.state_dict())
    assert numbers(after) == sorted(set(range(3, COUNT + 3)) - {row["n"] for row in seen})


def test_rows_without_pictures_differ_by_their_questions_and_their_keys_last():
    yes = [{"role": "assistant", "content": "yes"}]
    rows = [{"images": [], "prompt": [{"role": "user", "content": text}], "completion": yes} for text in "ab"]
    (batch,) = make(Source(rows), shuffle=False)
    assert batch["key"] == ["text 03252447f7dc0ca4", "text f027c9a6d1349e29"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a fox", "chosen": [{"role": "assistant", "content": "Sure!"}]},
        {"caption": "a fox", "completion": [{"role": "assistant", "content": "Sure!"}]},
        {"captions": [{"from": "blip", "text": "a fox"}]},
    ],
)
def test_what_only_resembles_a_chat_keeps_its_caption(record):
    (batch,) = make(Source([{"image": chat(1)["images"][0], **record}]))
    assert batch["caption"] == ["a fox"]


def test_a_chat_that_is_asked_for_needs_no_caption(caplog):
    call = [{"role": "user", "content": "Time?"}, {"role": "assistant", "content": [], "tool_calls": ["clock"]}]
    (batch,) = make([chat(1), {"n": 0, "images": [], "messages": call}], shuffle=False)
    assert batch["caption"] == ["Answer 1", ""]
    assert batch["messages"][1] == call
    assert not caplog.text


def test_an_imagefolders_lists_and_its_held_out_rows_without_pictures(tmp_path):
    for split, own in (("train", range(6)), ("test", range(6, 9))):
        path = write_chats("table", tmp_path / split, own)
        path.with_name("metadata.jsonl").write_text(path.read_text().replace('"images"', '"file_names"'))
        path.unlink()
    loader = make(tmp_path)
    assert numbers(loader) == list(range(6))
    assert loader.sources[0].layout == "imagefolder"


@pytest.mark.parametrize("image_size", [None, 8])
def test_a_csv_spells_its_lists_as_pandas_does(tmp_path, image_size):
    files = {"a.png": chat(1)["images"][0], "set.csv": "images,caption\n['a.png'],a fox\n"}
    (batch,) = make(Source(write_files(tmp_path, files) / "set.csv"), image_size=image_size)
    assert batch["key"] == ["a.png"]
