"""A `FileType` of the user's own works with every layout, and with buckets, mixes, caches, ranks and resume."""

import errno
import json
import random
import shutil
import wave

import numpy as np
import pytest
import torch

from loaders import Cache, Crop, Encoder, ErrorBudget, FileType, Loader, Source
from loaders.diagnostics import check, list_caches
from loaders.errors import CacheError, DamagedContent, DatasetError, SampleError, SettingError, StateError
from tests.helpers import (
    DATA,
    assert_resumes_at_every_step,
    encoded,
    epochs,
    json_lines,
    npy,
    picture,
    wav,
    write_files,
)
from tests.shards import tar_bytes

LAYOUTS = ["folder", "subfolders", "manifest", "metadata", "tars", "parquet", "records", "records of paths"]
COUNT = 12


def read_wav(file):
    try:
        with wave.open(file) as sound:
            return np.frombuffer(sound.readframes(sound.getnframes()), "<i2").astype(np.float32)
    except (wave.Error, EOFError) as error:
        raise DamagedContent("is no WAV file") from error


def length_of_wav(file):
    with wave.open(file) as sound:
        return (sound.getnframes(),)


def read_noisily(file):
    return torch.from_numpy(read_wav(file)) + torch.rand(())


def sound_type(**changes):
    return FileType(**{"extensions": "wav", "read": read_wav, "version": "1", **changes})


def write_sounds(folder, changes=()):
    files = {f"{n:02d}.wav": wav(n) for n in range(COUNT)}
    captions = {f"{n:02d}.txt": f"sound {n}" for n in range(COUNT)}
    return write_files(folder, {**files, **captions, **dict(changes)})


def sounds_in(layout, folder, has_pictures=False, **changes):
    """Writes the sounds in a layout, and returns their source."""
    names = [f"{n:02d}" for n in range(COUNT)]
    photo = encoded(picture(16, 16))
    files = {f"{name}.wav": wav(int(name)) for name in names}
    files.update({f"{name}.jpg": photo for name in names if has_pictures})
    captions = {f"{name}.txt": f"sound {int(name)}" for name in names}
    paths = [{"audio": f"{name}.wav", "image": f"{name}.jpg", "text": captions[f"{name}.txt"]} for name in names]
    contents = [{**record, "audio": files[record["audio"]], "image": photo} for record in paths]
    data = folder
    settings = {"images": "image"} if has_pictures else {}
    place = "audio"
    if layout in ("folder", "tars"):
        members = dict(sorted({**files, **captions}.items()))
        write_files(folder, members if layout == "folder" else {"0.tar": tar_bytes(members)})
        settings = {}
        place = "{stem}.wav" if has_pictures else ""
    elif layout == "subfolders":
        write_files(folder / "audio", {name: data for name, data in {**files, **captions}.items() if "jpg" not in name})
        write_files(folder / "image", {name: data for name, data in files.items() if "jpg" in name})
    elif layout == "manifest":
        data = write_files(folder, {**files, "all.jsonl": json_lines(*paths)}) / "all.jsonl"
    elif layout == "metadata":
        renamed = {"file_name": "image", "audio_file_name": "audio"} if has_pictures else {"file_name": "audio"}
        records = [{"text": row["text"], **{new: row[old] for new, old in renamed.items()}} for row in paths]
        write_files(folder, {**files, "metadata.jsonl": json_lines(*records)})
        place = "audio" if has_pictures else ""
    elif layout == "parquet":
        import pyarrow.parquet

        folder.mkdir(exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(contents), folder / "0.parquet")
    elif layout == "records":
        data = contents
    else:
        data = paths
        settings["root"] = write_files(folder, files)
    return Source(data, files={"sound": sound_type(place=place, **changes)}, **settings)


def in_folder(folder, **changes):
    return Source(folder, files={"sound": sound_type(**changes)})


def sounds_by_number(loader):
    """Returns one epoch's sounds as lists, by the number in their captions."""
    found = {}
    for batch in loader:
        for caption, sound in zip(batch["caption"], batch["sound"]):
            found[int(caption.split()[1])] = sound.tolist()
    return found


EXPECTED = {n: [n] * (10 + 10 * (n % 2)) for n in range(COUNT)}


@pytest.mark.parametrize("has_pictures", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_each_caption_its_sound_with_a_cold_and_a_warm_cache(tmp_path, layout, has_pictures):
    source = sounds_in(layout, tmp_path / "set", has_pictures)
    settings = {"image_size": 16} if has_pictures else {"buckets": True}
    assert sounds_by_number(Loader(source, 4, **settings)) == EXPECTED
    for _ in range(2):
        loader = Loader(source, 4, cache=tmp_path / "cache", **settings)
        assert sounds_by_number(loader) == EXPECTED
    assert loader.stats.cached == COUNT


@pytest.mark.parametrize("shape", [None, length_of_wav])
@pytest.mark.parametrize("layout", ["folder", "tars", "records"])
def test_the_arrays_shapes_make_the_buckets(tmp_path, layout, shape):
    source = sounds_in(layout, tmp_path, shape=shape)
    assert Loader(source, 4, buckets=True).buckets == {(10,): 6, (20,): 6}
    with pytest.raises(DatasetError, match="the arrays differ in shape.*buckets=True"):
        Loader(source, 4)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("processes", [False, True])
def test_it_resumes_at_every_step_on_other_workers(tmp_path, is_cached, processes):
    source = sounds_in("folder", tmp_path / "set")
    cache = tmp_path / "cache" if is_cached else None
    expected = Loader(source, 4, buckets=True, workers=0)
    settings = {"buckets": True, "cache": cache, "workers": 1, "processes": processes}
    assert_resumes_at_every_step(expected, lambda: Loader(source, 4, **settings), epoch_count=1)


def test_a_warm_cache_reads_only_the_few_samples_that_it_checks(tmp_path, settled):
    reads = []

    def counted(file):
        reads.append(array := read_wav(file))
        return array

    folder = write_files(tmp_path / "set", {f"{n:03d}.wav": wav(n, 10) for n in range(200)})
    source = Source(folder, files={"sound": sound_type(read=counted)}, caption="a sound")
    done = Loader(source, 4, cache=tmp_path / "cache").prepare()
    assert (done.made, done.reused) == (200, 0)
    reads.clear()
    epochs(Loader(source, 4, cache=tmp_path / "cache"))
    assert len({array[0] for array in reads}) <= 24
    assert [item.kind for item in list_caches(tmp_path / "cache")[tmp_path / "cache"]] == ["files"]


def test_the_stored_sample_of_a_cache_is_served(tmp_path):
    cache = shutil.copytree(DATA / "cache-v2-files", tmp_path / "cache")
    before = {path.name: path.read_bytes() for path in cache.glob("*.data")}
    files = {"0.wav": wav(0), "1.wav": wav(1), "0.txt": "sound 0", "1.txt": "sound 1"}
    loader = Loader(in_folder(write_files(tmp_path / "set", files)), 1, buckets=True, cache=cache)
    assert sounds_by_number(loader) == {0: EXPECTED[0], 1: EXPECTED[1]}
    assert {path.name: path.read_bytes() for path in cache.glob("*.data")} == before


def test_an_edited_file_is_read_again(tmp_path):
    source = sounds_in("folder", tmp_path / "set")
    epochs(Loader(source, 4, buckets=True, cache=tmp_path / "cache"))
    write_files(tmp_path / "set", {"03.wav": wav(99, 30)})
    assert sounds_by_number(Loader(source, 4, buckets=True, cache=tmp_path / "cache"))[3] == [99] * 30


@pytest.mark.parametrize("layout", ["folder", "tars"])
def test_a_changed_function_needs_a_new_version(tmp_path, layout, settled):
    sounds_in(layout, tmp_path / "set")

    def loader(read, version):
        source = in_folder(tmp_path / "set", read=read, version=version)
        return Loader(source, 4, buckets=True, cache=tmp_path / "cache")

    def louder(file):
        return 2 * read_wav(file)

    first = loader(read_wav, "1")
    epochs(first)
    with pytest.raises(CacheError, match="give it a new version"):
        epochs(loader(louder, "1"))
    assert sounds_by_number(loader(louder, "2"))[1] == [2] * 20
    assert loader(lambda file: read_wav(file)[:5], "3").buckets == {(5,): COUNT}
    with pytest.raises(StateError, match="FileType of sound"):
        loader(louder, "2").load_state_dict(first.state_dict())


@pytest.mark.parametrize("case", ["nearly empty", "other samples"])
def test_a_changed_function_shows_whichever_samples_were_cached(tmp_path, case):
    folder = write_files(tmp_path / "set", {f"{n:03d}.wav": wav(n, 10) for n in range(1, 200)})

    def loader(read):
        source = Source(folder, files={"sound": sound_type(read=read)}, caption="a sound")
        return Loader(source, 1, cache=tmp_path / "cache", workers=0)

    if case == "nearly empty":
        next(iter(loader(read_wav)))
    else:
        loader(read_wav).prepare()
        (folder / "001.wav").unlink()
    with pytest.raises(CacheError, match="give it a new version"):
        next(iter(loader(lambda file: 2 * read_wav(file))))


def test_a_shape_that_disagrees_with_the_array_stops_the_run(tmp_path):
    loader = Loader(sounds_in("folder", tmp_path, shape=lambda file: (10,)), 12)
    with pytest.raises(SampleError, match=r"\.wav.*gave the shape \(20,\).*the two must agree"):
        epochs(loader)


def test_a_failing_disk_is_tried_again_while_shapes_are_read(tmp_path):
    failures = [OSError(errno.EIO, "Input/output error")]

    def length(file):
        if failures:
            raise failures.pop()
        return length_of_wav(file)

    assert Loader(sounds_in("folder", tmp_path, shape=length), 4, buckets=True, workers=0).samples == COUNT


def test_draws_repeat_but_cannot_be_cached(tmp_path):
    source = sounds_in("folder", tmp_path / "set", read=read_noisily)
    first, second = epochs(Loader(source, 6, buckets=True), 2)[::2]
    assert first != second
    assert epochs(Loader(source, 6, buckets=True, workers=0), 2)[::2] == [first, second]
    with pytest.raises(SettingError, match="draws random numbers"):
        epochs(Loader(source, 6, buckets=True, cache=tmp_path / "cache"))


def test_draws_that_threads_share_stop_the_run(tmp_path):
    source = sounds_in("folder", tmp_path, read=lambda file: read_wav(file) + random.random())
    with pytest.raises(SettingError, match="gives other results when it is called again"):
        epochs(Loader(source, 6, buckets=True, workers=2))


def test_sources_of_a_mix_read_one_file_each_in_their_own_way(tmp_path):
    folder = write_sounds(tmp_path / "set")
    sources = [in_folder(folder), in_folder(folder, read=lambda file: -read_wav(file), version="negated")]
    for batch in Loader(sources, 4, buckets=True, cache=tmp_path / "cache"):
        numbers = torch.tensor([float(key[:2]) for key in batch["key"]])
        assert torch.equal(batch["sound"][:, 0], numbers * (1 - 2 * batch["source_index"]))


@pytest.mark.parametrize("layout", ["folder", "tars"])
def test_a_damaged_file_is_skipped_and_any_other_error_names_where_it_was(tmp_path, layout):
    members = {"a.wav": wav(0), "a.txt": "a", "b.wav": wav(2), "b.txt": "b", "c.wav": b"junk", "c.txt": "c"}
    write_files(tmp_path, members if layout == "folder" else {"0.tar": tar_bytes(members)})
    loader = Loader(in_folder(tmp_path), 2, errors=ErrorBudget(share=0.5))
    assert [(path[-5:], "is no WAV file" in reason) for path, reason in loader.skipped] == [("c.wav", True)]
    with pytest.raises(SampleError, match=r"c\.wav: EOFError.*DamagedContent"):
        Loader(in_folder(tmp_path, shape=length_of_wav, version="2"), 2)


def test_damage_that_only_reading_shows_gets_a_substitute(tmp_path):
    folder = write_sounds(tmp_path, {"04.wav": b"junk"})
    source = in_folder(folder, read=lambda file: read_wav(file)[:10], shape=lambda file: (10,))
    loader = Loader(source, 4)
    assert sounds_by_number(loader) == {n: [n] * 10 for n in range(COUNT) if n != 4}
    assert list(loader.damaged) == ["04.wav"]
    assert [finding.path for finding in check(loader, deep=True).findings if finding.kind == "damaged"] == ["04.wav"]


@pytest.mark.parametrize("ending", ["wav", "npy"])
@pytest.mark.parametrize("listed", ["test.txt", "splits.json"])
def test_a_list_holds_out_files_that_are_no_pictures(tmp_path, listed, ending):
    content = wav(0) if ending == "wav" else npy(np.zeros(3))
    files = {f"{name}.{ending}": content for name in "abcde"}
    names = [f"a.{ending}", f"b.{ending}"]
    write_files(tmp_path, {**files, listed: "\n".join(names) if listed == "test.txt" else json.dumps({"test": names})})
    entry = {"files": {"sound": sound_type()}} if ending == "wav" else {"latents": "."}
    batch = next(iter(Loader(Source(tmp_path, caption="a sound", **entry), 8)))
    assert sorted(batch["key"]) == [f"{name}.{ending}" for name in "cde"]


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float64, "uint8", "bool"])
def test_an_entry_has_its_types_dtype_also_from_a_cache(tmp_path, dtype):
    file_type = sound_type(dtype=dtype)

    def read(file):
        sound = torch.from_numpy(read_wav(file))
        return sound if file_type.dtype.is_floating_point else sound.to(file_type.dtype)

    source = sounds_in("folder", tmp_path / "set", read=read, dtype=dtype)
    for _ in range(2):
        batch = next(iter(Loader(source, 3, buckets=True, shuffle=False, cache=tmp_path / "cache")))
        assert batch["sound"].dtype == file_type.dtype
        assert torch.equal(batch["sound"][:, 0], torch.tensor([0, 2, 4]).to(file_type.dtype))


def test_beside_pictures_sequences_are_padded_to_the_longest(tmp_path):
    source = sounds_in("folder", tmp_path, has_pictures=True)
    batch = next(iter(Loader(source, 2, image_size=16, shuffle=False, tokenizer="simple", text_len="longest")))
    assert batch["sound"].tolist() == [[0] * 20, [1] * 20]
    assert batch["sound_mask"].sum(dim=1).tolist() == [10, 20]


def test_it_can_lead_latents_and_captions_embeddings(tmp_path):
    folder = write_sounds(tmp_path / "set", {f"{n:02d}.npy": npy(np.full(2, n)) for n in range(COUNT)})
    source = Source(folder, latents="{stem}.npy", files={"sound": sound_type()})
    lengths = Encoder(lambda batch: torch.tensor([[len(text)] for text in batch["caption"]]), "lengths")
    for batch in Loader(source, 3, buckets=True, cache=Cache(tmp_path / "cache", embeddings=lengths)):
        assert batch["latent"][:, 0].tolist() == batch["sound"][:, 0].tolist()
        assert batch["embedding"][:, 0].tolist() == list(map(len, batch["caption"]))


@pytest.mark.parametrize(
    "read, message",
    [
        (lambda file: [1.0], "must return a NumPy array or a tensor, not list"),
        (lambda file: np.zeros(3, np.uint8), "returned torch.uint8, but FileType.dtype is torch.float32"),
        (lambda file: np.array(1.0), "needs at least one axis"),
    ],
)
def test_a_result_of_the_wrong_kind_is_refused(tmp_path, read, message):
    with pytest.raises(SettingError, match=message):
        Loader(sounds_in("folder", tmp_path, read=read), 2)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda data: sound_type(extensions="*.wav"), "FileType.extensions must be"),
        (lambda data: sound_type(read=None), "FileType.read must be callable"),
        (lambda data: sound_type(version=1), "FileType.version must be"),
        (lambda data: sound_type(dtype="complex64"), "FileType.dtype must be"),
        (lambda data: Source(data, files=sound_type()), "must be a dict of name"),
        (lambda data: Source(data, images="a", files={"sound": sound_type()}), 'needs a place, such as "{stem}.wav"'),
        (lambda data: Loader(in_folder(data), 2, crop=Crop(flip=0.5)), "delivered as they are read, so crop"),
        (lambda data: Loader([in_folder(data), in_folder(data, dtype="float16")], 2), "must give the same entries"),
        (lambda data: Loader(in_folder(data), 2, cache=Cache(data, latents=Encoder(len, "a"))), "this source has none"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, build, message):
    with pytest.raises(SettingError, match=message):
        build(tmp_path)


def test_a_map_beside_a_picture_cannot_follow_its_flip(tmp_path):
    source = sounds_in("folder", tmp_path, has_pictures=True, read=lambda file: np.zeros((4, 4)))
    with pytest.raises(SettingError, match="a FileType's arrays cannot follow"):
        Loader(source, 2, crop=Crop(flip=0.5))


def negated(file):
    return -read_wav(file)


def test_two_entries_of_one_version_keep_their_own_arrays(tmp_path):
    records = [{"audio": wav(n, 10), "text": "a sound"} for n in range(1, COUNT)]
    files = {"plain": sound_type(place="audio"), "negated": sound_type(place="audio", read=negated)}
    for batch in Loader(Source(records, files=files), 4, cache=tmp_path):
        assert torch.equal(batch["negated"], -batch["plain"])


def test_sources_with_different_functions_need_different_versions(tmp_path):
    with pytest.raises(SettingError, match="give each its own version"):
        Loader([in_folder(tmp_path), in_folder(tmp_path, read=negated)], 2)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_rare_draw_cannot_be_cached(tmp_path, draw):
    source = sounds_in("folder", tmp_path / "set", read=lambda file: read_wav(file) * float(draw() > 1e-6))
    with pytest.raises(SettingError, match="draws random numbers"):
        epochs(Loader(source, 6, buckets=True, cache=tmp_path / "cache", workers=0))


def test_a_generator_of_its_own_cannot_be_cached(tmp_path):
    source = sounds_in("folder", tmp_path / "set", read=lambda file: np.random.default_rng().random(4))
    with pytest.raises(SettingError, match="draws random numbers"):
        epochs(Loader(source, 6, cache=tmp_path / "cache"))


def test_stored_ids_must_be_exactly_todays(tmp_path):
    def loader(first_id):
        source = in_folder(tmp_path / "set", read=lambda file: np.arange(first_id, first_id + 9), dtype="int64")
        return Loader(source, 4, cache=tmp_path / "cache")

    write_sounds(tmp_path / "set")
    epochs(loader(10_000))
    with pytest.raises(CacheError, match="give it a new version"):
        epochs(loader(10_001))


def test_a_row_counts_as_cached_only_if_its_picture_was(tmp_path):
    source = sounds_in("folder", tmp_path / "set", has_pictures=True)
    epochs(Loader(source, 4, image_size=16, cache=tmp_path / "cache"))
    loader = Loader(source, 4, image_size=8, cache=tmp_path / "cache")
    epochs(loader)
    assert loader.stats.cached == 0


def test_check_finds_a_copy_in_the_test_split(tmp_path):
    write_sounds(tmp_path / "train")
    write_files(tmp_path / "test", {"a.wav": wav(3), "a.txt": "a copy"})
    findings = check(Loader(in_folder(tmp_path), 4, buckets=True), folder=tmp_path).findings
    assert [finding.path for finding in findings if finding.kind == "split_duplicates"] == ["train/03.wav"]


@pytest.mark.parametrize("name", ["03.wav", "03.txt"])
def test_any_of_a_samples_files_excludes_it(tmp_path, name):
    loader = Loader(sounds_in("folder", tmp_path, has_pictures=True), 4, image_size=16, exclude=[name])
    assert set(EXPECTED) - set(sounds_by_number(loader)) == {3}


def test_an_ipu_refuses_arrays_of_several_shapes(tmp_path, poptorch):
    with pytest.raises(SettingError, match="all arrays of 'sound' need the same"):
        Loader(sounds_in("folder", tmp_path, has_pictures=True), 4, image_size=16, device="ipu")


def source_of_ending(data, ending):
    if ending == "wav":
        return Source(data, files={"sound": sound_type()})
    return Source(data, latents="file" if data.is_file() else ".")


@pytest.mark.posix
@pytest.mark.parametrize("ending", ["wav", "npy"])
def test_broken_links_count_against_the_budget(tmp_path, ending):
    write_files(tmp_path, {f"0.{ending}": wav(0) if ending == "wav" else npy(np.zeros(3)), "0.txt": "a"})
    for number in range(1, 5):
        (tmp_path / f"{number}.{ending}").symlink_to("gone")
    with pytest.raises(DatasetError, match="too much of .* is lost"):
        Loader(source_of_ending(tmp_path, ending), 1)


@pytest.mark.parametrize("ending", ["wav", "npy"])
def test_stray_quotes_do_not_swallow_rows_of_other_files(tmp_path, ending):
    table = f'file,caption\n0.{ending},"one\n1.{ending},two\n2.{ending},three"\n'
    with pytest.raises(DatasetError, match="a quoted cell runs on over later records"):
        Loader(source_of_ending(write_files(tmp_path, {"all.csv": table}) / "all.csv", ending), 1)


def test_a_kohya_file_needs_a_place_beside_its_pictures(tmp_path):
    with pytest.raises(SettingError, match="needs a place beside them"):
        Loader(in_folder(write_files(tmp_path, {"set.toml": ""}) / "set.toml"), 1)


def test_an_offered_line_leaves_the_functions_out(tmp_path):
    with pytest.raises(DatasetError, match=r"Source\(.*files=\.\.\., "):
        Loader(in_folder(write_files(tmp_path, {"a.wav": wav(0)})), 1)
