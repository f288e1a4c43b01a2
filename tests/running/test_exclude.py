"""`Loader(exclude=keys)`, and what a cache must hold for substitutes."""

import pytest

from loaders import Cache, Encoder, ErrorBudget, GeneratedData, Loader, Source
from loaders.errors import DatasetError, SettingError
from tests import encoders
from tests.helpers import epochs, json_lines, write_files, write_pairs, write_shapes
from tests.shards import write_tars

WIDE, TALL = (60, 90), (90, 60)


def make(source, **settings):
    return Loader(source, 4, **{"image_size": 8, "workers": 2, **settings})


def keys_of(steps):
    return {row["key"] for step in steps for row in step}


@pytest.mark.parametrize("layout", ["folder", "tars", "processes"])
def test_only_the_excluded_slots_change_and_saved_state_fits(tmp_path, layout):
    source = write_tars(tmp_path, 2, 6) if layout == "tars" else write_pairs(tmp_path, 12)
    whole = make(source)
    first = epochs(whole)
    state, before, keys = whole.state_dict(), epochs(whole, 3), sorted(keys_of(first))[::2]
    loader = make(source, exclude=keys, errors=ErrorBudget(0, 0), processes=layout == "processes")
    loader.load_state_dict(state)
    after = epochs(loader, 3)
    pairs = list(zip(sum(before, []), sum(after, [])))
    assert len(pairs) == 36
    assert all((old == new) != (old["key"] in keys) for old, new in pairs)
    assert keys_of(after).isdisjoint(keys)
    assert not loader.damaged
    assert not loader.stats.replaced


def test_excluding_a_damaged_sample_keeps_its_substitutes_and_never_reads_it(tmp_path, reads):
    damaged = make(write_pairs(tmp_path, 8, damaged={1, 2, 5}), workers=0)
    before = epochs(damaged, 4)
    reads.clear()
    partly = make(tmp_path, exclude=["001.jpg", "005.jpg"])
    assert epochs(partly, 4) == before
    assert list(partly.damaged) == ["002.jpg"]
    assert reads
    assert not [path for path in reads if path.endswith(("001.jpg", "005.jpg"))]


def test_keys_in_a_mix_and_keys_that_match_nothing(tmp_path, caplog):
    mix = [write_pairs(tmp_path / "a", 4, damaged={0}), write_pairs(tmp_path / "b", 4)]
    met = make(mix)
    list(met)
    loader = make(
        mix, exclude=[*met.damaged, mix[0] / "001.jpg", mix[1] / "001.jpg", "01.jpg"], errors=ErrorBudget(0, 0)
    )
    seen = {(row["source_index"], row["key"][2]) for step in epochs(loader) for row in step}
    assert seen == {(0, "2"), (0, "3"), (1, "0"), (1, "2"), (1, "3")}
    assert "match no sample: '01.jpg'." in caplog.text


def test_a_key_of_different_sources_pictures_must_be_given_in_full(tmp_path, caplog):
    a, b = write_pairs(tmp_path / "a", 3), write_pairs(tmp_path / "b", 3)
    with pytest.raises(SettingError, match="in full: '.*/a/001.jpg', '.*/b/001.jpg'"):
        make([a, b], exclude=["001.jpg"])
    assert keys_of(epochs(make([a, Source(a, repeats=2)], exclude=["001.jpg"]))) == {"000.jpg", "002.jpg"}
    assert caplog.messages == []


@pytest.mark.parametrize("key", ["cats/001", "001", "001.jpg", "/old/mount/set/cats/001.jpg"])
def test_a_misspelled_key_does_not_let_its_sample_through(tmp_path, key):
    write_pairs(tmp_path / "set/cats", 3)
    with pytest.raises(SettingError, match="Write 'cats/001.jpg'"):
        make(tmp_path / "set", exclude=["cats/000.jpg", key])


@pytest.mark.parametrize("folders, is_mix", [(["", "b"], False), (["a", "b"], False), (["a/x", "b/x"], True)])
def test_the_damaged_samples_of_an_earlier_run_may_have_been_deleted(tmp_path, folders, is_mix):
    first, second = write_pairs(tmp_path / folders[0], 3, damaged={1}), write_pairs(tmp_path / folders[1], 3)
    source = [first, second] if is_mix else tmp_path
    earlier = make(source)
    list(earlier)
    assert len(earlier.damaged) == 1
    (first / "001.jpg").unlink()
    (batch,) = Loader(source, 8, image_size=8, exclude=earlier.damaged)
    assert sorted(key[-5] for key in batch["key"]) == ["0", "0", "1", "2", "2"]


def test_keys_from_a_column_and_files_that_are_bad_from_the_start(tmp_path, caplog):
    records = json_lines(*[{"image": f"{n:03d}.jpg", "text": "a", "id": 10 + n} for n in range(6)])
    write_files(write_pairs(tmp_path, 5), {"set.jsonl": records, "000.jpg": ""})
    source = Source(tmp_path / "set.jsonl", key="id")
    loader = make(source, exclude=[10, "11", "005.jpg"], buckets=[(8, 8)], errors=ErrorBudget(0, 0))
    assert keys_of(epochs(loader)) == {"12", "13", "14"}
    assert "match no sample" not in caplog.text


def test_what_cannot_be_excluded(tmp_path):
    a, b = write_pairs(tmp_path / "a", 1), write_pairs(tmp_path / "b", 3)
    for source in (a, [Source(a, rows=2), Source(b, rows=2)]):
        with pytest.raises(DatasetError, match="no sample that can stand in for .*000.jpg"):
            make(source, exclude=[a / "000.jpg"])
    for source, keys in ((b, "000.jpg"), (b, [None]), (GeneratedData(), ["generated/0"])):
        with pytest.raises(SettingError, match="exclude"):
            make(source, exclude=keys)


def test_excluded_samples_are_not_prepared(tmp_path, reads):
    data = write_shapes(tmp_path / "set", [WIDE, TALL] * 3)
    loader = encoders.make(data, encoders.cache_of(tmp_path / "cache", encoders.Model()), exclude=["000.jpg"])
    assert loader.prepare(release=True).made == 5 * 2 + 5 * 2 + 1  # flips, captions and the empty one
    assert len(keys_of(epochs(loader, 2))) == 5
    assert not [path for path in reads if path.endswith("000.jpg")]


@pytest.mark.parametrize("cause", ["picture", "caption", "excluded", "rows"])
def test_prepare_makes_what_a_bucket_with_no_sound_sample_borrows(tmp_path, cause):
    data = write_shapes(tmp_path / "set", [TALL] + [WIDE] * 4, damaged={0} if cause in ("picture", "rows") else ())
    write_files(data, {"000.txt": b"\0\xff\0"} if cause == "caption" else {})
    other = write_shapes(tmp_path / "other", [TALL, WIDE])
    source = [Source(data, rows=2), Source(other, rows=1)] if cause == "rows" else data
    model, settings = encoders.Model(), {"exclude": ["000.jpg"] * (cause == "excluded")}
    loader = encoders.make(source, encoders.cache_of(tmp_path / "cache", model), **settings)
    loader.prepare(release=True)
    absent = Cache(tmp_path / "cache", None, Encoder(None, model), Encoder(None, [model, "text"]))
    expected = epochs(encoders.make(source, encoders.cache_of(tmp_path / "fresh", model), **settings), 4)
    assert epochs(loader, 4) == epochs(encoders.make(source, absent, **settings), 4) == expected
    assert len(loader.damaged) == (cause != "excluded")
