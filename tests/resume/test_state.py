"""The saved form of state: its fixed keys, its size, what it notices, and its earlier versions."""

import json

import pytest
import torch
from PIL import Image

from loaders import Captions, Crop, Loader, Source, get_data
from loaders.errors import StateError
from loaders.resume.state import parse_state
from tests.helpers import (
    DATA,
    as_version_1,
    dalle_configs,
    epochs,
    json_lines,
    state_details,
    take,
    write_files,
    write_pairs,
)
from tests.resume.test_changes import keys, make, png, put_files, put_shards


def paths_in(state):
    """The keys at every depth."""
    return {name: paths_in(value) if isinstance(value, dict) else type(value) for name, value in state.items()}


def changed_run(folder):
    """A loader with many settings, one step after a change in mid-epoch."""
    old = make(folder)
    take(old, 2)
    new = make(folder, 3, captions=Captions(trigger="sks"))
    new.load_state_dict(old.state_dict(), on_change="continue")
    take(new, 1)
    return new


def as_version_2(state):
    """The state of an unchanged epoch, as release ec51e6a saved it."""
    details = state_details(state)
    sketch = {**details["set"], "sources": [source[:5] for source in details["set"]["sources"]]}
    fingerprint = {name: value for name, value in details["fingerprint"].items() if name != "contents"}
    return {**state, "version": 2, "order": 2, "fingerprint": fingerprint, "set": sketch}


def test_the_keys_do_not_depend_on_settings_or_history(folder):
    assert paths_in(changed_run(folder).state_dict()) == paths_in(make(folder).state_dict())


@pytest.mark.tooling
def test_a_distributed_checkpoint_restores_a_changed_epoch_and_notices_other_settings(folder, tmp_path):
    import torch.distributed.checkpoint as dcp

    saved = changed_run(folder)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path, no_dist=True)
    restored = make(folder, 3, captions=Captions(trigger="sks"))
    dcp.load({"loader": restored}, checkpoint_id=tmp_path, no_dist=True)
    assert epochs(restored) == epochs(saved)[1:]
    with pytest.raises(StateError, match="captions was"):
        dcp.load({"loader": make(folder, 3)}, checkpoint_id=tmp_path, no_dist=True)


@pytest.mark.tooling
def test_an_older_distributed_checkpoint_is_refused_and_the_advice_works(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    stored = json.loads((DATA / "state-v2/state.json").read_text())
    dcp.save({"loader": stored["state"]}, checkpoint_id=tmp_path / "old", no_dist=True)
    loader = make(put_shards(tmp_path / "set", [1, 2, 3, 5]), 3, buckets=True)
    loader.load_set_records(DATA / "state-v2")
    with pytest.raises(StateError, match="dcp_to_torch_save"):
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "old", no_dist=True)
    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    loader.load_state_dict(torch.load(tmp_path / "whole.pt")["loader"])
    assert [batch["key"] for batch in loader] == stored["rest"]


def test_stored_state_of_version_3_goes_on_with_the_same_rows(tmp_path):
    stored = json.loads((DATA / "state-v3.json").read_text())
    loader = make(put_shards(tmp_path, [1, 2, 3, 5]), 3, buckets=True, crop=Crop(flip=0.5))
    loader.load_state_dict(stored["state"])
    assert [batch["key"] for batch in loader] == stored["rest"]


def test_a_long_list_in_a_filter_is_not_spelled_out(tmp_path, monkeypatch):
    def loader(last, batch_size=4, **more):
        records = [{"image": png(n), "caption": "a", "id": f"customer-{n}", "n": n} for n in range(24)]
        where = {"id": [f"customer-{n}" for n in range(4, last)], **more}
        return make(Source(records, where=where), batch_size)

    old = loader(10_000)
    seen = keys(take(old, 2))
    state = old.state_dict()
    assert len(json.dumps(state)) < 1200
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # The set record is not there.
    new = loader(10_000, 3, n=(0, 20))
    whole = keys(epochs(new))
    new.load_state_dict(state, on_change="continue")
    assert keys(epochs(new)) == whole - seen
    with pytest.raises(StateError, match="too long to be saved.*save_set_records"):
        loader(20).load_state_dict(state, on_change="continue")


def test_another_caption_column_is_noticed(tmp_path):
    records = [{"image": f"{n}.png", "short": "s", "long": "l"} for n in range(8)]
    table = write_files(put_files(tmp_path, range(8)), {"set.jsonl": json_lines(*records)}) / "set.jsonl"
    state = make(Source(table, text="short")).state_dict()
    with pytest.raises(StateError, match="caption column was 'short' and is now 'long'"):
        make(Source(table, text="long")).load_state_dict(state)


@pytest.mark.parametrize("on_change", ["error", "continue"])
@pytest.mark.parametrize("captions", [{"caption": "a {name}"}, {"text": "name"}, {"text": {"name": 1, "other": 1}}])
def test_reordered_records_of_one_size_are_noticed(captions, on_change):
    records = [{"image": Image.new("RGB", (8, 8), (n, n, n)), "name": f"n{n}", "other": "a"} for n in range(12)]
    old = make(Source(records, **captions))
    take(old, 1)
    with pytest.raises(StateError, match="contents was"):
        make(Source(records[::-1], **captions)).load_state_dict(old.state_dict(), on_change)


@pytest.mark.parametrize("captions", [{}, {"caption": "a {text}"}])
def test_version_2_state_tells_reordered_records_from_the_same(captions):
    records = [{"image": png(n), "text": f"n{n}"} for n in range(12)]
    old = make(Source(records, **captions))
    seen = keys(take(old, 1))
    state = as_version_2(old.state_dict())
    with pytest.raises(StateError, match="no keys but their numbers"):
        make(Source(records[::-1], **captions)).load_state_dict(state, on_change="continue")
    new = make(Source(records, **captions), 3)
    new.load_state_dict(state, on_change="continue")
    assert sorted((seen + keys(epochs(new))).elements()) == sorted(map(str, range(12)))


def test_the_split_of_get_data_is_read_in_its_older_spelling(folder):
    loader = get_data(dalle_configs(folder, validation_share=0.25), None, 8)
    state = as_version_1({**loader.state_dict(), "step": 2})
    state["fingerprint"]["split"] = "Split(part='train', validation=0.25)"
    loader.load_state_dict(state)
    assert len(epochs(loader)) == len(loader) - 2


def test_a_run_of_version_1_keeps_its_order_to_the_end_of_its_epoch(tmp_path):
    def loader():
        return make([Source(tmp_path, repeats=n / 13, limit=3) for n in range(1, 9)])

    write_pairs(tmp_path, 3)
    restored = loader()
    restored.load_state_dict(as_version_1(restored.state_dict()))
    saved_again = loader()
    saved_again.load_state_dict(restored.state_dict())
    expected = epochs(loader(), 3)
    for each in (restored, saved_again):
        sources = [row["source_index"] for step in epochs(each) for row in step]
        assert sorted(sources) == [3, 4, 5, 6, 6, 7, 7, 7]  # as release 3695c95 deals them
        assert parse_state(each.state_dict()).position.order_version == 2
        assert epochs(each, 2) == expected[len(each) :]


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"order": 3}', None])
def test_damaged_details_are_refused(folder, text):
    loader = Loader(folder, 4)
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict({**loader.state_dict(), "fingerprint": {"dataset": text}})
