"""When lost samples stop a run."""

import shutil

import pytest

from loaders import ErrorBudget, EveryDreamBatch, Loader, Source, TextImageDataset, get_data
from loaders.errors import DatasetError, SettingError, StorageError
from loaders.storage import files as storage
from tests.forms import Sample, delivered, source_in
from tests.helpers import dalle_configs, epochs, json_lines, worker_threads, write_files, write_pairs, write_shapes
from tests.shards import write_tars


def make(folder, **settings):
    return Loader(folder, 4, image_size=4, **settings)


def test_the_run_stops_at_the_same_step_for_any_workers_with_a_summary(tmp_path):
    write_files(write_pairs(tmp_path, 40, damaged=range(0, 40, 4)), {"001.txt": ""})
    stops = set()
    for workers in (0, 1, 5):
        loader = make(tmp_path, errors=ErrorBudget(count=6), workers=workers)
        with pytest.raises(DatasetError, match=r"samples are bad.*Premature end of JPEG file \(\d\).*\d.jpg: ") as stop:
            list(loader)
        stops.add((loader.state_dict()["step"], str(stop.value)))
    assert len(stops) == 1
    assert 0 < stops.pop()[0] < 10
    assert not worker_threads()


def test_both_the_count_and_the_share_must_be_passed(tmp_path, caplog):
    write_pairs(tmp_path, 12, damaged={2, 7})
    for budget in (ErrorBudget(2, 0), ErrorBudget(0, 0.3), ErrorBudget()):
        assert len(epochs(make(tmp_path, errors=budget, shuffle=False), 30)) == 90
    assert caplog.text.count("002.jpg") == 3
    with pytest.raises(DatasetError, match="1 samples are bad.*002.jpg"):
        next(iter(make(tmp_path, errors=ErrorBudget(0, 0), shuffle=False)))


def test_missing_files_and_unreadable_headers_count_at_the_start(tmp_path, caplog):
    records = [{"image": f"{n:03d}.jpg", "text": "a"} for n in range(70)]
    manifest = write_files(write_pairs(tmp_path, 10), {"set.jsonl": json_lines(*records), "000.jpg": ""}) / "set.jsonl"
    with pytest.raises(DatasetError, match=r"87% of its samples.*60 \(listed, but there is no such file"):
        make(manifest, buckets=True)
    assert "skipping '011.jpg': listed, but" in caplog.text
    assert "skipping '000.jpg': unreadable" in caplog.text
    assert len(make(manifest, errors=ErrorBudget(share=1)).skipped) == 60


def test_get_data_has_the_budget_too(tmp_path):
    write_pairs(tmp_path, 70, damaged=range(55))
    with pytest.raises(DatasetError, match="samples are bad"):
        list(get_data(dalle_configs(tmp_path), None, 4))
    assert len(list(get_data(dalle_configs(tmp_path, error_budget=1), None, 4))) == 35


def test_a_large_set_that_is_all_bad_stops_after_few_reads(tmp_path, reads):
    write_files(tmp_path, {f"{n}.{extension}": "junk" for n in range(3000) for extension in ("jpg", "txt")})
    with pytest.raises(DatasetError, match="201 samples in a row are damaged"):
        next(iter(Loader(tmp_path, 64, image_size=4, workers=0, errors=ErrorBudget(share=1))))
    assert len(reads) == 64 + 200  # one task, and its first row's substitutes


def test_a_mount_that_has_gone_is_never_papered_over(tmp_path, monkeypatch):
    naps = []
    monkeypatch.setattr(storage.time, "sleep", naps.append)
    loader = make(write_pairs(tmp_path / "mount", 40), workers=0)
    batches = iter(loader)
    next(batches)
    shutil.rmtree(tmp_path / "mount")
    with pytest.raises(StorageError, match="mount/.*No such file"):
        next(batches)
    assert len(naps) == 3
    assert not loader.damaged


def test_bad_settings(folder):
    for build in (lambda: ErrorBudget(share=5), lambda: ErrorBudget(-1), lambda: make(folder, errors=10)):
        with pytest.raises(SettingError, match="ErrorBudget"):
            build()


def test_a_small_set_that_is_mostly_bad_stops_under_the_default_count(tmp_path):
    write_pairs(tmp_path, 12, damaged=range(10))
    for settings in ({}, {"errors": ErrorBudget(share=0.5)}, {"rank": 1, "world_size": 3}):
        with pytest.raises(DatasetError, match=r"most of the set.*\d.jpg: .*ErrorBudget\(share=1\)"):
            epochs(make(tmp_path, **settings), 3)


def test_only_a_share_allows_most_of_a_set_to_be_lost(tmp_path):
    write_pairs(tmp_path, 12, damaged=range(10))
    assert len(epochs(make(tmp_path, errors=ErrorBudget(share=0.9)), 3)) == 9
    for loader in (make(tmp_path, errors=ErrorBudget(count=20)), get_data(dalle_configs(tmp_path), None, 4)):
        with pytest.raises(DatasetError, match="most of the set"):
            epochs(loader, 3)


def test_it_is_the_whole_epoch_that_counts_and_not_one_ranks_slots(tmp_path):
    bad, good = write_pairs(tmp_path / "bad", 5, damaged=range(4)), write_pairs(tmp_path / "good", 15)
    unlucky = make([bad, good], shuffle=False, rank=0, world_size=5)
    assert len(epochs(unlucky, 5)) == 5
    assert unlucky.stats.replaced == unlucky.stats.samples
    for mix in ([Source(bad, weight=9), Source(good, weight=1)], [Source(bad, rows=3), Source(good, rows=1)]):
        with pytest.raises(DatasetError, match="[34] samples are bad.*most of the set"):
            epochs(make(mix), 5)


def test_an_absent_shard_counts_as_an_average_one(tmp_path):
    write_tars(tmp_path, 20, 3)
    (tmp_path / "007.tar").unlink()
    assert len(make(f"{tmp_path}/{{000..019}}.tar", errors=ErrorBudget(0, 0.06))) == 15
    with pytest.raises(DatasetError, match="3 samples are bad, about 5% .*007.tar"):
        make(f"{tmp_path}/{{000..019}}.tar", errors=ErrorBudget(2, 0.04))
    with pytest.raises(DatasetError, match="52% of its samples"):
        make([write_pairs(tmp_path / "loose", 4), f"{tmp_path}/{{000..039}}.tar"])


def test_shards_that_are_announced_or_cut_count_by_their_samples(tmp_path):
    whole = (write_tars(tmp_path / "whole", 1, 20) / "000.tar").read_bytes()
    write_files(tmp_path / "one of three", {"train-00000-of-00003.tar": whole})
    with pytest.raises(DatasetError, match="67% of its samples"):
        make(tmp_path / "one of three")
    write_files(tmp_path / "cut", {f"{number}.tar": whole[: len(whole) * 2 // 3] for number in range(2)})
    with pytest.raises(DatasetError, match="none of its shards is whole"):
        make(tmp_path / "cut")
    assert make(tmp_path / "one of three", errors=ErrorBudget(share=1)).samples == 20


def _dalle(folder, **errors):
    return TextImageDataset(folder, 8, 4, truncate_captions=True, **errors)


def _everydream(folder, **errors):
    return EveryDreamBatch(folder, repeats=1, resolution=256, **errors)


@pytest.mark.parametrize("dataset_of", [_dalle, _everydream])
def test_the_map_style_drop_ins_have_the_budget_too(tmp_path, dataset_of):
    write_shapes(tmp_path, [(48, 48)] * 6, damaged=range(4))

    def read_all(dataset):
        return [dataset[item] for item in range(len(dataset))]

    with pytest.raises(DatasetError, match="most of the set"):
        read_all(dataset_of(tmp_path))
    assert len(read_all(dataset_of(tmp_path, errors=ErrorBudget(share=1)))) == 6


def test_many_alike_warnings_become_a_count(tmp_path, caplog):
    write_pairs(tmp_path, 40, damaged=range(12))
    epochs(make(tmp_path))
    assert len(caplog.messages) == 6
    assert caplog.messages[-1].startswith("10 damaged")


@pytest.mark.parametrize("form", ["sidecar", "jsonl", "parquet shard", "tar"])
def test_only_the_samples_that_a_filter_asks_for_count(tmp_path, form):
    few = [Sample(number, "" if number else "a fox", artist="Bo") for number in range(4)]
    many = [Sample(number, "a fox", artist="Cy") for number in range(4, 40)]
    with pytest.raises(DatasetError, match="75% of its samples"):
        delivered(source_in(form, few + many, tmp_path / "a", where={"artist": "Bo"}))
    uncaptioned = [sample._replace(caption="") for sample in many]
    assert delivered(source_in(form, few[:1] + uncaptioned, tmp_path / "b", where={"artist": "Bo"})) == [(0, "a fox")]


@pytest.mark.parametrize("sign", ["0000{}_stats.json", "0000{}.tar.part"])
def test_a_download_that_stopped_announces_its_other_shards(tmp_path, sign):
    (write_tars(tmp_path, 1) / "000.tar").rename(tmp_path / "00000.tar")
    write_files(tmp_path, {sign.format(number): "{}" for number in range(4)})
    with pytest.raises(DatasetError, match="75% of its samples"):
        make(tmp_path)
    assert make(f"{tmp_path}/*.tar").samples == 10
