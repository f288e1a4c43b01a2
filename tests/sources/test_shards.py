"""Reading tar and Parquet shards as they are published."""

import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loaders import Captions, Crop, LoaderError, Shards, Source, Split, get_data
from loaders.cli.main import main
from loaders.errors import DatasetError, SettingError
from tests.helpers import (
    LENIENT,
    assert_resumes_at_every_step,
    dalle_configs,
    encoded,
    epochs,
    exif,
    json_lines,
    picture,
    run_python,
    samples_of,
    valid_rows,
    write_files,
    write_pairs,
)
from tests.shards import BUCKETS, jpeg, make, numbers_in, sample_members, tar_bytes, write_parquet, write_tars


@pytest.fixture(scope="module", params=[write_tars, write_parquet])
def shards(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("shards"))


def pixels_by_caption(loader):
    return {row["caption"]: (row["image"], row["original_size"]) for row in valid_rows(epochs(loader))}


def as_a_folder(folder, count=40):
    return write_files(folder, {name: data for name, data in sample_members(range(count)) if name[-4:] != "json"})


def skipped_by(source, **changes):
    return dict(make(source, 1, **changes).skipped)


@pytest.mark.parametrize("changes", [{}, {"buckets": BUCKETS}, {"processes": True}, {"workers": 0, "shuffle": False}])
def test_shards_give_the_pixels_of_the_same_files_in_a_folder(shards, tmp_path, changes):
    loader = make(shards, **changes)
    assert pixels_by_caption(loader) == pixels_by_caption(make(as_a_folder(tmp_path), **changes))
    assert numbers_in(loader) == list(range(40))
    assert not loader.skipped


def test_ranks_resume_and_every_feature(shards, tmp_path):
    folder = write_pairs(tmp_path, 9)
    source = [Source(shards, weight=3, shards=Shards(window=8)), Source(folder, weight=1)]
    changes = {"buckets": BUCKETS, "crop": Crop(scale=(0.5, 1), flip=0.5), "captions": Captions(dropout=0.2)}
    whole = valid_rows(epochs(make(source, 6, **changes), 2))
    parts = [epochs(make(source, 2, rank=rank, world_size=3, **changes), 2) for rank in range(3)]
    assert valid_rows([sum(step, []) for step in zip(*parts)]) == whole
    assert_resumes_at_every_step(make(source, 12, **changes), lambda: make(source, 12, **changes), 2)
    train, held = (numbers_in(make(shards, split=Split(part, 0.3))) for part in ("train", "validation"))
    assert sorted(train + held) == list(range(40))
    assert held


def test_get_data_and_the_cache(shards, tmp_path, decodes):
    plain = epochs(get_data(dalle_configs(shards), None, 16), 3)
    decodes.clear()
    assert epochs(get_data(dalle_configs(shards, cache=tmp_path), None, 16), 3) == plain
    assert len(decodes) == 40
    assert make(shards, cache=tmp_path).prepare()[:2] == (0, 40)


@pytest.mark.posix
def test_poptorchs_fetcher_reads_them(shards, poptorch):
    loader = get_data(dalle_configs(shards), poptorch.Options(), 16, async_dataloader=True)
    try:
        assert epochs(loader, 2) == epochs(get_data(dalle_configs(shards), None, 16), 2)
    finally:
        loader.terminate()


def test_a_glob_a_brace_pattern_or_one_file(shards, caplog):
    ending = next(shards.iterdir()).suffix
    assert numbers_in(make(f"{shards}/00[12]{ending}")) == list(range(10, 30))
    assert numbers_in(make(shards / f"003{ending}")) == list(range(30, 40))
    loader = make(f"{shards}/{{002..004}}{ending}")
    assert numbers_in(loader) == list(range(20, 40))
    assert "a gap in the shards' numbering" in caplog.text
    assert [path for path, _ in loader.skipped] == [f"004{ending}"]
    with pytest.raises(DatasetError, match="has no .tar or .parquet shards"):
        make(f"{shards}/x*{ending}")


@pytest.mark.parametrize(
    "filters, kept",
    [
        ({"min_side": 50}, lambda n: n % 3 == 2),
        ({"max_aspect": 1.3}, lambda n: n % 3 == 2),
        ({"where": {"score": (5, None), "language": "de"}}, lambda n: n >= 5 and n % 2),
        ({"where": {"score": [1, 2, 39]}}, lambda n: n in (1, 2, 39)),
    ],
)
def test_filters_apply_before_planning(shards, filters, kept):
    loader = make(shards, 1, shards=filters)
    expected = list(filter(kept, range(40)))
    assert numbers_in(loader) == expected
    assert len(loader) == len(expected)
    assert sum(int(reason.split()[-1]) for _, reason in loader.skipped) == 40 - len(expected)


def test_bad_filters(shards, folder):
    with pytest.raises(DatasetError, match="did you mean 'score'"):
        make(shards, shards={"where": {"scores": (0, 1)}})
    with pytest.raises(DatasetError, match="no usable sample: .*filters"):
        make(shards, shards={"min_side": 999})
    with pytest.raises(SettingError, match="sidecar layout, so Shards' filters cannot apply"):
        make(folder, shards={"min_side": 9})
    with pytest.raises(SettingError, match="low, high"):
        Shards(where={"score": lambda score: score > 1})


def test_replacement_captions_are_joined_by_key(shards, tmp_path, caplog):
    caplog.set_level("INFO", "loaders")
    full_key = samples_of(shards)[3][0]
    table = tmp_path / "new.jsonl"
    records = [("00001", "new 101"), (full_key, ["new 103", "other 103"]), ("unknown", "nobody")]
    table.write_text(json_lines(*({"key": key, "caption": caption} for key, caption in records)))
    assert numbers_in(make(shards, shards={"captions": table})) == sorted({*range(40), 101, 103} - {1, 3})
    assert "2 captions were replaced, and 1 keys matched nothing" in caplog.text
    table.write_text(json_lines({"key": "00001", "caption": "edited 201"}))
    assert numbers_in(make(shards, shards={"captions": table}))[-1] == 201
    table.write_text(json_lines({"key": "1.jpg", "caption": "none"}))
    with pytest.raises(DatasetError, match="no key in .*new.jsonl"):
        make(shards, shards={"captions": table})


def test_equal_keys_in_two_shards_are_two_samples(tmp_path):
    write_files(tmp_path / "set", {f"{n}.tar": tar_bytes({"a.jpg": jpeg(n), "a.txt": f"photo {n}"}) for n in (0, 7)})
    assert samples_of(tmp_path / "set") == [("0.tar/a.jpg", "photo 0"), ("7.tar/a.jpg", "photo 7")]
    write_files(tmp_path, {"new.csv": "key,caption\na,which one\n"})
    with pytest.raises(DatasetError, match="could mean 0.tar/a.jpg or 7.tar/a.jpg"):
        make(tmp_path / "set", shards={"captions": tmp_path / "new.csv"})


def test_members_out_of_order_with_dots_and_strays(tmp_path):
    members = [
        ("./b.txt", "b\nin two lines"),
        ("v1.2/a.v2.JPG", jpeg(0)),
        ("v1.2/a.v3.jpg", jpeg(1)),
        ("./b.png", encoded(picture(9, 9), "PNG")),
        ("v1.2/a.v3.txt", "third"),
        ("v1.2/a.v2.TXT", "second é".encode("utf-16")),
        ("c.main.jpg", jpeg(2)),
        ("c.json", json.dumps({"caption": "from the record"})),
        ("._b.png", "junk"),
        ("b.cls", "3"),
        ("bare.jpg", jpeg(3)),
        ("lone.txt", "no picture"),
        ("broken.jpg", "junk"),
        ("broken.txt", "broken"),
        *[("twice.jpg", jpeg(4)), ("twice.txt", "one"), ("twice.jpg", jpeg(5)), ("twice.txt", "other")],
        *[("pair.a.jpg", jpeg(6)), ("pair.b.jpg", jpeg(9)), ("pair.txt", "a pair")],
    ]
    write_files(tmp_path, {"0.tar": tar_bytes(members), "README.txt": "about", "cover.png": jpeg(0)})
    assert [(key[6:], caption) for key, caption in samples_of(tmp_path)] == [
        ("v1.2/a.v2.JPG", "second é"),
        ("v1.2/a.v3.jpg", "third"),
        ("b.png", "b in two lines"),
        ("c.main.jpg", "from the record"),
    ]
    skipped = skipped_by(tmp_path)
    inside = ["bare.jpg", "lone.txt", "broken.jpg", "twice.jpg", "pair.a.jpg"]
    assert set(skipped) == {"0.tar", "README.txt", "cover.png", *(f"0.tar/{name}" for name in inside)}
    assert "choose among 'a.jpg', 'b.jpg' with images=" in skipped["0.tar/pair.a.jpg"]
    assert ("0.tar/bare.jpg", "") in samples_of(tmp_path, captions=Captions(missing="empty"))
    (batch,) = make(Source(tmp_path, images={"source": "a.jpg"}, masks="b.jpg"))
    assert batch["caption"] == ["a pair"]
    assert batch["mask"].shape == (1, 1, 16, 16)


def test_a_zipped_caption_is_used_whole_or_not_at_all(tmp_path):
    long_caption = " ".join(f"word{n * 7919}" for n in range(50))
    captions = {
        "whole": gzip.compress(b"a fox"),
        "joined": gzip.compress(b"a fox ") + gzip.compress(b"in snow"),
        "padded": gzip.compress(b"an owl") + b"\n",
        "huge": gzip.compress(b"a" + b" " * 2**20 + b"fox"),
        "cut": gzip.compress(long_caption.encode())[:-60],
    }
    members = {f"{stem}.jpg": jpeg(0) for stem in captions}
    members.update({f"{stem}.txt.gz": data for stem, data in captions.items()})
    write_files(tmp_path, {"0.tar": tar_bytes(members)})
    assert [caption for _, caption in samples_of(tmp_path)] == ["a fox", "a fox in snow", "an owl"]
    assert "unpacks to over 1 MiB" in skipped_by(tmp_path)["0.tar/huge.jpg"]
    assert "unusable record: cut.txt is not a whole gzip file" in skipped_by(tmp_path)["0.tar/cut.jpg"]


def test_a_further_caption_may_be_zipped_too(tmp_path):
    members = {"0.jpg": jpeg(0), "0.txt": "a", "0.long.txt.gz": gzip.compress(b"a fox")}
    write_files(tmp_path, {"0.tar": tar_bytes(members)})
    assert samples_of(Source(tmp_path, text="long")) == [("0.tar/0.jpg", "a fox")]


@pytest.mark.parametrize("folders", [("", ""), ("wide/", "long/")], ids=["one file", "two folders"])
def test_arrays_whose_patterns_end_alike_keep_their_own_shapes(tmp_path, folders):
    arrays = io.BytesIO()
    np.savez(arrays, wide=np.ones((2, 3), "f4"), long=np.ones(5, "f4"))
    members = {"0.jpg": jpeg(0), "0.txt": "a", **{f"{folder}0.npz": arrays.getvalue() for folder in folders}}
    patterns = {"wide": folders[0] + "{stem}.npz", "long": folders[1] + "{stem}.npz"}
    (batch,) = make(Source(write_files(tmp_path, {"0.tar": tar_bytes(members)}), latents=patterns))
    assert batch["wide"].shape == (1, 2, 3)
    assert batch["long"].shape == (1, 5)


WHOLE = tar_bytes(sample_members(range(4)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, WHOLE.index(b"photo 3") + 7))
def test_a_cut_off_tar_gives_its_whole_samples_and_reports_the_loss(tmp_path_factory, length):
    folder = write_files(
        tmp_path_factory.mktemp("cut"), {"a.tar": WHOLE[:length], "b.tar": tar_bytes(sample_members([9]))}
    )
    whole = [n for n in range(4) if WHOLE.index(f"photo {n}".encode()) + 7 <= length]
    loader = make(folder, tokenizer=None, errors=LENIENT)
    assert numbers_in(loader) == [*whole, 9]
    assert "cut-off" in dict(loader.skipped)["a.tar"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 8000), st.binary(min_size=1, max_size=9)), max_size=6))
def test_a_mangled_tar_loads_or_gets_a_clear_error(tmp_path_factory, edits):
    data = bytearray(WHOLE)
    for at, noise in edits:
        data[at : at + len(noise)] = noise
    try:
        loader = make(write_files(tmp_path_factory.mktemp("mangled"), {"a.tar": bytes(data)}), tokenizer=None)
        assert len(valid_rows(epochs(loader))) == 4 or loader.skipped
    except LoaderError as error:
        assert "mangled" in str(error)


def test_tars_joined_with_cat(tmp_path):
    assert numbers_in(make(write_files(tmp_path, {"a.tar": WHOLE + tar_bytes(sample_members([8]))}))) == [0, 1, 2, 3, 8]


@pytest.mark.parametrize("name, given", [("a.tar.gz", ""), ("a.tgz", "a.tgz"), ("a.tar", ""), ("a.tar.gz", "*.gz")])
def test_compressed_tars_say_what_to_do(tmp_path, name, given):
    with pytest.raises(DatasetError, match=f"{name} is compressed.*gunzip"):
        make(write_files(tmp_path, {name: gzip.compress(WHOLE)}) / given)


def parquet(path, rows):
    import pyarrow.parquet

    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("whole_folder", [False, True])
def test_url_only_parquet_says_what_to_do(tmp_path, whole_folder):
    path = parquet(tmp_path / "a.parquet", [{"URL": "https://example.com/a.jpg", "TEXT": "a cat"}])
    with pytest.raises(DatasetError, match="URLs.*img2dataset"):
        make(tmp_path if whole_folder else path)


@pytest.mark.parametrize("kind", ["webdataset", "parquet"])
def test_img2datasets_output(tmp_path, kind, caplog):
    caplog.set_level("INFO", "loaders")
    sideways = json.dumps({"Image Orientation": "Rotated 90 CW"})
    records = [
        {"key": "000000000", "caption": "turned", "status": "success", "exif": sideways},
        {"key": "000000001", "caption": "failed", "status": "failed_to_download", "exif": None},
    ]
    stored = picture(60, 30)
    if kind == "parquet":
        parquet(tmp_path / "00000.parquet", [{**records[0], "jpg": encoded(stored)}, {**records[1], "jpg": None}])
    else:
        members = {
            "000000000.jpg": encoded(stored),
            "000000000.json": json.dumps(records[0]),
            "000000000.txt": "turned",
        }
        write_files(parquet(tmp_path / "00000.parquet", records).parent, {"00000.tar": tar_bytes(members)})
    loader = make(write_files(tmp_path, {"00000_stats.json": "{}"}), buckets=BUCKETS)
    write_files(tmp_path / ".twin", {"a.jpg": encoded(stored, exif=exif(6)), "a.txt": "turned"})
    assert pixels_by_caption(loader) == pixels_by_caption(make(tmp_path / ".twin", buckets=BUCKETS))
    assert loader.sources[0].layout == kind
    assert "lost their EXIF" in caplog.text
    assert "skipping" not in caplog.text


def test_parquet_splits_columns_and_damage(tmp_path):
    def row(n, **changes):
        return {"before": {"bytes": jpeg(n), "path": None}, "after": jpeg(n + 3), "prompt": [f"edit {n}"], **changes}

    parquet(
        tmp_path / "data" / "train-00000.parquet", [row(0), row(1, before={"bytes": None, "path": "a.jpg"}), row(2)]
    )
    cut = parquet(tmp_path / "data" / "train-00001.parquet", [row(4)])
    cut.write_bytes(cut.read_bytes()[:-50])
    parquet(tmp_path / "data" / "test-00000.parquet", [row(5)])
    with pytest.raises(DatasetError, match=r"\['before', 'after'\] could be the image"):
        make(tmp_path)
    loader = make(Source(tmp_path, images=["after", "before"]), errors=LENIENT)
    assert numbers_in(loader) == [0, 2]
    reasons = {path[5:]: reason[:16] for path, reason in loader.skipped}
    assert reasons == {
        "test-00000.parquet": "in another split",
        "train-00000.parquet/1": "unusable record:",
        "train-00001.parquet": "cut-off or damag",
    }
    write_files(tmp_path, {f"data/.twin/{name}/0.jpg": jpeg(n) for name, n in (("after", 3), ("before", 0))})
    twin = make(Source(tmp_path / "data/.twin", images=["after", "before"]), captions=Captions(missing="empty"))
    ours = next(row for row in valid_rows(epochs(loader)) if row["caption"] == "edit 0")
    assert all(ours[name] == epochs(twin)[0][0][name] for name in ("after", "before"))


def test_check_reports_on_shards(tmp_path, capsys):
    members = dict(sample_members(range(6)))
    members.update({"00001.jpg": members["00001.jpg"][:-300], "00004.jpg": members["00003.jpg"]})
    write_files(tmp_path / "set", {"a.tar": tar_bytes(members), "b.tar": WHOLE[:100]})
    assert main(["check", f"{tmp_path}/set/*.tar", "--deep", "--json", "--html", str(tmp_path / "page.html")]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [file["path"] for file in report["damaged"]] == ["a.tar/00001.jpg", "b.tar"]
    assert report["samples"] == 5
    assert report["duplicates"] == [["a.tar/00003.jpg", "a.tar/00004.jpg"]]
    assert make(tmp_path / "set").damaged == {}
    assert len(numbers_in(make(tmp_path / "set", errors=LENIENT))) == 6


@pytest.mark.tooling
def test_shards_written_by_webdataset(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(tmp_path / "%04d.tar"), maxcount=16, verbose=0) as writer:
        for n in range(40):
            writer.write(
                {"__key__": f"{'long/' * 30}é{n}", "jpg": jpeg(n), "txt": f"photo {n}", "json": {"n": n}, "cls": 1}
            )
    assert pixels_by_caption(make(tmp_path)) == pixels_by_caption(make(as_a_folder(tmp_path / ".twin")))
    assert numbers_in(make(tmp_path, shards={"where": {"n": (None, 2)}})) == [0, 1, 2]


@pytest.mark.tooling
def test_shards_written_by_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    columns = {
        "image": [{"bytes": jpeg(n), "path": None} for n in range(40)],
        "text": [f"photo {n}" for n in range(40)],
    }
    whole = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    for shard in range(2):
        whole.shard(2, shard).to_parquet(tmp_path / "data" / f"train-0000{shard}-of-00002.parquet", batch_size=7)
    assert pixels_by_caption(make(tmp_path)) == pixels_by_caption(make(as_a_folder(tmp_path / ".twin")))


def test_a_parquet_manifest_with_a_column_of_hashes_is_no_shard(tmp_path):
    path = parquet(write_pairs(tmp_path, 1) / "list.parquet", [{"file_name": "000.jpg", "text": "a", "md5": b"\x01"}])
    assert samples_of(path) == [("000.jpg", "a")]


def test_exit_is_clean_while_parquet_is_being_fetched(tmp_path):
    script = f"from tests.shards import make; unfinished = iter(make({str(tmp_path)!r})); next(unfinished)"
    write_parquet(tmp_path, 1, 3000, 2)
    done = run_python("-c", script)
    assert done.returncode == 0
    assert "terminate" not in done.stderr
