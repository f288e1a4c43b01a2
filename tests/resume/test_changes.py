"""Changing data and settings in mid-epoch, with on_change="continue"."""

import dataclasses
import functools
import io
import itertools
import json
import logging
import os
import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from loaders import Buckets, Captions, Crop, GeneratedData, Loader, Packs, Shards, Source, Split
from loaders.errors import StateError
from tests.helpers import DATA, as_version_1, epochs, json_lines, state_details, take, with_details, write_files
from tests.shards import tar_bytes


def png(number):
    out = io.BytesIO()
    Image.new("RGB", [(24, 24), (36, 16), (16, 36)][number * number % 7 % 3], (number, 0, 0)).save(out, "PNG")
    return out.getvalue()


def put_files(folder, numbers, text="a"):
    shutil.rmtree(folder, ignore_errors=True)
    return write_files(folder, {f"{n}.{end}": data for n in numbers for end, data in (("png", png(n)), ("txt", text))})


def put_shards(folder, numbers, each=6):
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if int(path.stem) not in numbers:
            path.unlink()
    for shard in numbers:
        if not (folder / f"{shard:02d}.tar").exists():
            members = {}
            for n in range(each + shard % 3):
                members.update({f"{n}.png": png(n + shard), f"{n}.txt": "a", f"{n}.json": json.dumps({"score": n})})
            (folder / f"{shard:02d}.tar").write_bytes(tar_bytes(members))
    return folder


def make(source, batch_size=4, **settings):
    return Loader(source, batch_size, **{"image_size": 8, "workers": 0, "dtype": "uint8", **settings})


def keys(steps):
    return Counter(row["key"] for step in steps for row in step if row["valid"])


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def assert_continues(old, make_new, steps=2, state=None):
    seen = keys(take(old, steps))
    state, new = (state or saved)(old), make_new()
    whole = keys(epochs(new))
    new.load_state_dict(state, on_change="continue")
    assert keys(epochs(new)) == whole - seen != whole
    assert new.epoch == 1


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    def new_machine():
        home = tmp_path_factory.mktemp("home")
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        return home / "text-image-loaders" / "sets"

    new_machine()
    return new_machine


@dataclasses.dataclass
class Run:
    """A mix of shards and files, and the settings of one stretch of its epoch."""

    root: object
    shards: list
    files: list
    sources: tuple = ("shards", "files")
    shares: tuple = ({}, {})
    filter: object = dataclasses.field(default_factory=dict)
    rows: int = 2
    ranks: int = 1
    settings: object = dataclasses.field(default_factory=dict)

    def change(self, rng, fractions):
        choices = {
            "shards": [rng.sample(range(7), rng.randint(2, 5))],
            "files": [rng.sample(range(20), rng.randint(8, 16))],
            "sources": [("shards",), ("shards", "files"), ("files", "shards")],
            "shares": [({}, {}), ({"repeats": 2}, {}), ({}, {"repeats": 3})],
            "filter": [
                {},
                {"where": {"score": (1, None)}},
                {"where": lambda columns: columns["score"] != 2},
                {"shards": Shards(where={"score": [0, 2, 3, 5]}, window=8)},
                {"limit": 11},
            ],
            "rows": [1, 2, 3],
            "ranks": [1, 2, 3],
            "image_size": [8, 16],
            "buckets": [False, True, [(8, 8), (4, 12)], Buckets(resolutions=[8, 16])],
            "packs": [None, None, Packs(pixels=256)],
            "split": [None, Split("train", 0.1)],
            "shuffle": [True, True, False],
        }
        if fractions:
            choices["shares"] += [({"repeats": 1.5}, {"repeats": 0.6}), ({"weight": 1}, {"weight": 2})] * 3
        for name in rng.sample(sorted(choices), rng.randint(1, 5)):
            (vars(self) if name in vars(self) else self.settings)[name] = rng.choice(choices[name])
        put_shards(self.root / "shards", self.shards)
        put_files(self.root / "files", self.files)

    def loader(self, rank=0, ranks=1, **changes):
        own = {"shards": {**self.shares[0], **self.filter}, "files": self.shares[1]}
        sources = [Source(self.root / name, **own[name]) for name in self.sources]
        settings = {**self.settings, "crop": Crop(scale=(0.3, 1)), "rank": rank, "world_size": ranks, **changes}
        return make(sources, self.rows * self.ranks // ranks, **settings)

    def bounds(self):
        """How often a whole epoch holds each sample, at least and at most."""
        if not any(share.get("weight") or share.get("repeats", 1) % 1 for share in self.shares):
            return [keys(epochs(self.loader(seed=5)))] * 2
        once = keys(epochs(dataclasses.replace(self, shares=({}, {})).loader()))
        parts = [Counter({key: n for key, n in once.items() if (".tar" in key) == kind}) for kind in (True, False)]
        totals, least, most = [sum(part.values()) for part in parts], Counter(), Counter()
        weights = sum(share.get("weight", 0) for share, total in zip(self.shares, totals) if total)
        for part, total, share in zip(parts, totals, self.shares):
            for key, count in part.items():
                repeats = sum(totals) * share["weight"] / weights / total if weights else share["repeats"]
                least[key], most[key] = count * int(repeats), count * int(-(-repeats // 1))
        return least, most


def valid_steps(ranks, count):
    steps = zip(*[take(loader, count) for loader in ranks])
    return [[row for part in parts for row in part if row["valid"]] for parts in steps]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAINS", 6))))
def test_random_chains_of_changes_deliver_what_was_not_seen(tmp_path, seed):
    rng, run = random.Random(seed), Run(tmp_path, [0, 2, 4, 5], list(range(12)))
    seen, state = Counter(), None
    for _ in range(5):
        run.change(rng, fractions=seed % 2)
        ranks = [run.loader(rank, run.ranks, seed=5) for rank in range(run.ranks)]
        for loader in ranks if state else ():
            loader.load_state_dict(state, on_change="continue")
        state, (least, most) = saved(ranks[0]), run.bounds()
        assert all(saved(loader) == state for loader in ranks)
        alone = run.loader()
        alone.load_state_dict(state)
        rest = [] if alone.epoch else epochs(alone)
        assert not (least - seen) - keys(rest)
        assert not keys(rest) - (most - seen)
        if len(rest) < 2:
            break
        count = rng.randint(0, len(rest) // 2)
        assert valid_steps(ranks, count) == rest[:count]
        seen, state = seen + keys(rest[:count]), saved(ranks[-1])
        resumed, fresh = run.loader(), run.loader(seed=5)
        resumed.load_state_dict(state)
        fresh.set_epoch(1)
        assert take(resumed, len(rest) - count + 1) == rest[count:] + take(fresh, 1)
        assert not state_details(resumed.state_dict())["earlier"]


def test_what_was_seen_is_remembered_while_it_is_away(tmp_path):
    loader = make(put_files(tmp_path, range(20)))
    seen = keys(take(loader, 2))
    for numbers in ([n for n in range(20) if f"{n}.png" not in seen], range(22)):
        state, loader = saved(loader), make(put_files(tmp_path, numbers))
        loader.load_state_dict(state, on_change="continue")
        seen += keys(take(loader, 1))
    loader.load_state_dict(loader.state_dict())
    assert seen + keys(epochs(loader)) == Counter(f"{n}.png" for n in range(22))


@pytest.mark.parametrize("repeats", [0.6, 2.5, 20])
def test_another_batch_size_leaves_the_epochs_samples_and_resolutions_alone(tmp_path, repeats):
    def views(steps):
        return Counter((row["key"], str(row["target_size"])) for step in steps for row in step)

    source, buckets = Source(put_files(tmp_path, range(15)), repeats=repeats), Buckets(resolutions=[8, 16])
    state, seen = None, Counter()
    for batch_size in (3, 2, 4):
        loader = make(source, batch_size, buckets=buckets)
        loader.load_state_dict(state or saved(loader), on_change="continue")
        seen += views(take(loader, 2) if batch_size < 4 else epochs(loader))
        state = saved(loader)
    assert seen == views(epochs(make(source, buckets=buckets)))


def test_a_source_with_a_low_weight_does_not_get_its_part_anew(tmp_path):
    loader = make(Source(put_files(tmp_path, range(100)), repeats=0.2))
    seen, state = keys(take(loader, 4)), saved(loader)
    loader = make(Source(put_files(tmp_path, range(105)), repeats=0.2))
    loader.load_state_dict(state, on_change="continue")
    assert sorted((seen + keys(epochs(loader))).values()) == [1] * 21


ALONE = {
    "batch": ({}, {"batch_size": 3}),
    "resolution": ({"buckets": True}, {"buckets": True, "image_size": 16}),
    "buckets": ({"buckets": [(8, 8), (4, 12)]}, {}),
    "packs": ({"packs": Packs(pixels=128)}, {"buckets": True}),
    "split": ({"split": Split("train", 0.3)}, {}),
    "repeats": ({"source": {"repeats": 2}}, {"source": {"repeats": 3}}),
    "window": ({"source": {"shards": Shards(window=500)}}, {}),
    "where": (
        {"source": {"where": {"score": (2, float("inf"))}, "limit": 15}},
        {"source": {"where": {"score": {1, 2, 3}}}},
    ),
    "shards' filter": ({"source": {"shards": Shards(min_side=20, where={"score": (1, None)})}}, {}),
}


@pytest.mark.parametrize("name", ALONE)
def test_state_alone_is_enough_for_new_shards_and_other_settings(tmp_path, new_machine, name):
    def loader(shards, source=None, **settings):
        mix = [put_files(tmp_path / "files", range(5)), Source(put_shards(tmp_path / "set", shards), **source or {})]
        return make(mix[len(name) % 2 :], **settings)

    def moved_on():
        new_machine()
        return loader([1, 2, 4, 6, 7, 3] if name == "where" else [0, 1, 2, 4, 6, 7], **ALONE[name][1])

    assert_continues(loader([1, 2, 4, 6], **ALONE[name][0]), moved_on)


def test_records_are_written_once_and_travel(tmp_path, new_machine):
    records, loader = new_machine(), make(put_shards(tmp_path / "set", range(5)), buckets=True)
    seen = keys(take(loader, 2))
    assert not records.exists()
    state = saved(loader)
    (record,) = records.iterdir()
    written = record.stat().st_mtime_ns
    saved(make(tmp_path / "set", 3, buckets=True))
    assert [path.stat().st_mtime_ns for path in records.iterdir()] == [written]
    for number, shards in enumerate(([0, 1, 3, 4], [1, 2, 3, 4, 5])):
        loader.save_set_records(tmp_path / f"checkpoint{number}")
        new_machine()
        loader = make(put_shards(tmp_path / "set", shards), buckets=True)
        whole, before = keys(epochs(loader)), saved(loader)
        with pytest.raises(StateError, match=r"lost or changed shards.*set-v1-\w+.npz.*save_set_records"):
            loader.load_state_dict(state, on_change="continue")
        assert saved(loader) == before
        loader.load_set_records(tmp_path / f"checkpoint{number}")
        loader.load_state_dict(state, on_change="continue")
        seen += keys(take(loader, 1))
        state = saved(loader)
    loader.load_state_dict(state)
    assert keys(epochs(pickle.loads(pickle.dumps(loader)))) == whole - seen
    assert {path.suffix for path in (tmp_path / "set").iterdir()} == {".tar"}


def test_a_set_that_was_rebuilt_gets_its_record_for_later_changes(tmp_path, new_machine):
    loader = make(put_shards(tmp_path, range(3)))
    seen, state = keys(take(loader, 2)), saved(loader)
    new_machine()
    for shards in (range(4), range(1, 4)):
        loader = make(put_shards(tmp_path, shards))
        loader.load_state_dict(state, on_change="continue")
        state = saved(loader)
    assert keys(epochs(loader)) == keys(epochs(make(tmp_path))) - seen


def test_a_damaged_record_is_refused_and_an_unwritable_one_only_warns(tmp_path, new_machine, caplog):
    records, loader = new_machine(), make(put_files(tmp_path, range(12)))
    take(loader, 1)
    state, (record,) = saved(loader), records.iterdir()
    record.write_bytes(record.read_bytes()[:-40])
    with pytest.raises(StateError, match=f"other files.*{record.name}, is damaged"):
        make(put_files(tmp_path, range(13))).load_state_dict(state, on_change="continue")
    shutil.rmtree(records)
    records.write_text("in the way")
    assert saved(make(tmp_path))["step"] == 0
    assert "cannot write" in caplog.text


def test_a_stored_changed_state_and_its_record_go_on_with_the_same_rows(tmp_path, new_machine):
    stored, loader = (
        json.loads((DATA / "state-v2/state.json").read_text()),
        make(put_shards(tmp_path, [1, 2, 3, 5]), 3, buckets=True),
    )
    loader.load_set_records(DATA / "state-v2")
    loader.load_state_dict(stored["state"])
    assert [batch["key"] for batch in loader] == stored["rest"]


def test_state_grows_with_shards_and_not_with_samples(tmp_path):
    def size(name, shards, each):
        loader = make(put_shards(tmp_path / name, range(shards), each))
        take(loader, 1)
        state, loader = saved(loader), make(put_shards(tmp_path / name, range(shards + 1), each))
        loader.load_state_dict(state, on_change="continue")
        return len(json.dumps(saved(loader)))

    small = size("a", 2, 10)
    assert size("b", 2, 90) < small + 10
    assert size("c", 12, 10) < small + 10 * 40


def test_the_rest_keeps_to_few_shards_on_each_rank(tmp_path):
    loader = make(put_shards(tmp_path, range(16), 20), 8)
    take(loader, 10)
    state, reads = saved(loader), 0
    for rank in range(4):
        loader = make(put_shards(tmp_path, range(1, 18), 20), 2, rank=rank, world_size=4)
        loader.load_state_dict(state, on_change="continue")
        reads += len({key[:2] for key in keys(epochs(loader))})
    assert reads <= 1.5 * 17, "in a plain shuffle, each of the four would read all 17"


def test_a_peek_goes_back_only_to_the_change_and_an_empty_rest_ends_the_epoch(tmp_path):
    old, new = make(put_files(tmp_path, range(12))), make(tmp_path, 3)
    seen = keys(take(old, 2))
    new.load_state_dict(saved(old), on_change="continue")
    assert take(new, 1) == (rest := epochs(new))[:1]
    assert len(seen + keys(rest)) == 12
    assert len(new) == 4
    new = make(put_files(tmp_path, [int(key[:-4]) for key in seen]))
    new.load_state_dict(saved(old), on_change="continue")
    assert new.epoch == 1
    assert keys(epochs(new)) == seen


def test_sources_with_the_same_keys_are_told_apart_after_a_move(tmp_path):
    old = make([put_files(tmp_path / "a", range(9)), put_files(tmp_path / "b", range(9))])
    seen, state = Counter(("ab"[row["source_index"]], row["key"]) for step in take(old, 3) for row in step), saved(old)
    new = make([put_files(tmp_path / "moved" / name, range(10)) for name in "cba"])
    new.load_state_dict(state, on_change="continue")
    seen += Counter(("cba"[row["source_index"]], row["key"]) for step in epochs(new) for row in step)
    assert seen == Counter((name, f"{n}.png") for name in "abc" for n in range(10))


def test_a_renamed_source_is_known_by_its_keys_unless_another_has_them_too(tmp_path):
    def mix(*names, batch_size=4):
        return make(
            [put_files(tmp_path / name, range(9) if "cats" in name else range(9, 20)) for name in names], batch_size
        )

    def numbers(steps):
        return Counter(os.path.basename(key) for key in keys(steps).elements())

    old = mix("cats", "dogs")
    seen = numbers(take(old, 3))
    new = mix("dogs", "my cats", batch_size=3)
    new.load_state_dict(saved(old), on_change="continue")
    assert seen + numbers(epochs(new)) == Counter(f"{n}.png" for n in range(20))
    with pytest.raises(StateError, match="unclear which"):
        mix("dogs", "my cats", "your cats").load_state_dict(saved(old), on_change="continue")


def test_a_source_is_not_taken_for_another_by_its_name_alone_and_the_advice_works(tmp_path):
    dogs = put_files(tmp_path / "dogs", range(20, 32))
    old = make([put_files(tmp_path / "cats/train", range(10)), dogs])
    take(old, 3)
    new = make([put_files(tmp_path / "birds/train", range(12)), dogs])
    with pytest.raises(StateError, match="birds/train may be a new source"):
        new.load_state_dict(saved(old), on_change="continue")
    between = make(dogs)
    between.load_state_dict(saved(old), on_change="continue")
    new.load_state_dict(saved(between), on_change="continue")
    assert sum(row["source_index"] == 0 for step in epochs(new) for row in step) == 12


@pytest.mark.parametrize("on_change", ["error", "continue"])
@pytest.mark.parametrize("count", [12, 15])
@pytest.mark.parametrize("others", [[], ["owls"]])
def test_another_dataset_is_not_taken_for_one_with_the_same_names(tmp_path, others, count, on_change):
    def loader(top, animal, count):
        first = put_files(tmp_path / top / "train", range(count), animal)
        return make([first, *(put_files(tmp_path / top / name, range(20, 26), name) for name in others)])

    old = loader("here", "cat", 12)
    take(old, 2)
    new = loader("there", "dog", count)
    with pytest.raises(StateError, match="next_epoch"):
        new.load_state_dict(saved(old), on_change=on_change)
    new.load_state_dict(saved(old), on_change="next_epoch")
    assert new.epoch == 1


@pytest.mark.parametrize("others", [[], ["owls"]])
@pytest.mark.parametrize("name, text", [("cats", "another caption"), ("moved", "a")])
def test_a_source_may_either_move_or_get_new_captions(tmp_path, others, name, text):
    rest = [put_files(tmp_path / other, range(20, 26)) for other in others]
    old = make([put_files(tmp_path / "cats", range(12)), *rest])
    seen = sum(map(len, take(old, 2)))
    state = saved(old)
    new = make([put_files(tmp_path / name, range(12), text), *rest], batch_size=2)
    new.load_state_dict(state, on_change="continue")
    assert seen + sum(map(len, epochs(new))) == new.samples


def test_a_table_may_list_a_file_several_times(tmp_path):
    def table(numbers):
        write_files(tmp_path, {"set.jsonl": json_lines(*[{"image": f"{n}.png", "caption": "a"} for n in numbers])})
        return make(tmp_path / "set.jsonl")

    put_files(tmp_path, range(6))
    assert_continues(table([0, 1, 2, 3] * 3), lambda: table([5, 3, 2, 1] * 4))


def test_records_need_keys_only_if_they_change(folder):
    def loader(numbers, batch_size=4, **settings):
        records = [{"image": png(n), "text": "a", "id": f"n{n}"} for n in numbers]
        return make([Source(records, **settings), Source(folder, limit=2)], batch_size)

    assert_continues(loader(range(12), key="id"), lambda: loader(range(15, 2, -1), key="id"))
    assert_continues(loader(range(12)), lambda: loader(range(12), 3))
    assert_continues(make(GeneratedData(12)), lambda: make(GeneratedData(12), 3, image_size=4))
    with pytest.raises(StateError, match=r"no keys but their numbers.*Source\(key=\)"):
        assert_continues(loader(range(12)), lambda: loader(range(13)))
    with pytest.raises(StateError, match=r"Source\.key has changed"):
        assert_continues(loader(range(12)), lambda: loader(range(12), key="id"))


def test_listed_packs_continue_only_with_the_same_list(tmp_path, new_machine):
    packs = Packs([[0, 1, 2], [3], [4, 5], [6, 7], [8], [9, 0]])
    old = make(put_files(tmp_path, range(10)), 1, packs=packs)
    assert_continues(old, lambda: new_machine() and make(tmp_path, 2, packs=packs, buckets=True))
    with pytest.raises(StateError, match=r"Packs\.batches"):
        make(tmp_path).load_state_dict(saved(old), on_change="continue")


def test_fixed_rows_continue_only_with_the_same_steps(tmp_path):
    sources = [Source(put_files(tmp_path / name, range(8)), rows=2) for name in "ab"]
    old, new = make(sources), make(sources, captions=Captions(trigger="sks"))
    expected = epochs(new)[1:]
    take(old, 1)
    new.load_state_dict(saved(old), on_change="continue")
    assert epochs(new) == expected
    with pytest.raises(StateError, match=r"Source\.rows"):
        make(sources, image_size=4).load_state_dict(saved(old), on_change="continue")


def test_version_1_is_refused_where_it_holds_too_little_and_the_advice_works(tmp_path):
    old = make(put_files(tmp_path / "old", range(12)))
    seen, new = keys(take(old, 1)), make(put_files(tmp_path / "new", range(13)))
    state = as_version_1(saved(old))
    for on_change, words in {"error": "does not fit", "continue": "version 1.*next_epoch"}.items():
        with pytest.raises(StateError, match=words):
            new.load_state_dict(state, on_change)
    old.load_state_dict(state)
    new.load_state_dict(saved(old), on_change="continue")
    assert state_details(saved(new))["order"] == 1
    assert seen + keys(epochs(new)) == Counter(f"{n}.png" for n in range(13))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(first_step=0),
        lambda state: state.update(earlier=[1]),
        lambda state: state["earlier"][0].update(steps=99),
        lambda state: state["earlier"][0].update(global_batch=0),
        lambda state: state["set"].update(sources=[[0, "", "", "x"]]),
    ],
)
def test_damaged_changes_are_refused(folder, damage):
    old, new = make(folder), make(folder, 3)
    take(old, 2)
    new.load_state_dict(saved(old), on_change="continue")
    details = state_details(saved(new))
    damage(details)
    state = with_details(saved(new), details)
    with pytest.raises(StateError, match="damaged"):
        make(folder, 3).load_state_dict(state)


def test_ranks_that_appear_after_loading_are_refused(folder, monkeypatch):
    old, new = make(folder), make(folder, 3)
    take(old, 1)
    new.load_state_dict(saved(old), on_change="continue")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for use in (lambda: next(iter(new)), new.state_dict):
        with pytest.raises(StateError, match="after the ranks are set up"):
            use()


def captions(steps):
    return Counter(row["caption"] for step in steps for row in step)


def test_what_was_done_is_logged_as_information_in_plain_words(tmp_path, caplog):
    old = make(put_files(tmp_path, range(12)))
    take(old, 2)
    new = make(put_files(tmp_path, range(14)), 2)
    with caplog.at_level(logging.INFO, "loaders"):
        new.load_state_dict(saved(old), on_change="continue")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        (
            "INFO",
            "changed since the state was saved: the samples or their order, global batch. "
            "The run goes on with the 3 steps that are left of epoch 0",
        )
    ]


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("kinds", ["b", "ba", "cab"])
def test_sources_that_filter_one_table_are_told_apart(tmp_path, kinds, as_function):
    def source(kind):
        where = (lambda columns: columns["kind"] == kind) if as_function else {"kind": kind}
        return Source(tmp_path / "set.jsonl", where=where)

    records = [{"image": f"{n}.png", "caption": "a", "kind": "abc"[n % 3]} for n in range(30)]
    write_files(put_files(tmp_path, range(30)), {"set.jsonl": json_lines(*records)})
    assert_continues(make([source("a"), source("b")]), lambda: make(list(map(source, kinds))), steps=3)


def test_sources_of_one_table_that_all_change_are_refused_unless_their_filters_tell_them_apart(tmp_path):
    def loader(count, wheres):
        records = [{"image": f"{n}.png", "caption": "a", "odd": n % 2} for n in range(count)]
        write_files(tmp_path, {"set.jsonl": json_lines(*records)})
        return make([Source(tmp_path / "set.jsonl", where=where) for where in wheres])

    put_files(tmp_path, range(24))
    wheres = [{"odd": 0}, {"odd": 1}]
    assert_continues(loader(20, wheres), lambda: loader(24, wheres[::-1]))
    functions = [lambda columns: columns["odd"] == 0, lambda columns: columns["odd"] == 1]
    with pytest.raises(StateError, match="unclear which"):
        assert_continues(loader(20, functions), lambda: loader(24, functions[::-1]))


@pytest.mark.parametrize(
    "after", [{"cat": 20, "owl": 24}, {"cat": 20, "owl": 300}, {"dog": 30, "cat": 25}, {"dog": 24}], ids=str
)
def test_lists_of_records_with_the_same_keys_are_told_apart(after):
    def loader(counts):
        lists = [
            [{"id": n, "image": png(n % 9), "text": f"{name} {n}"} for n in range(counts[name])] for name in counts
        ]
        return make([Source(records, key="id") for records in lists])

    old = loader({"cat": 20, "dog": 24})
    seen = captions(take(old, 6))
    new = loader(after)
    whole = captions(epochs(new))
    state = saved(old)
    if "owl" in after:  # They may as well be the dogs, with other captions.
        with pytest.raises(StateError, match="may be a new source"):
            new.load_state_dict(state, on_change="continue")
        between = loader({"cat": 20})
        between.load_state_dict(state, on_change="continue")
        state = saved(between)
    new.load_state_dict(state, on_change="continue")
    assert captions(epochs(new)) == whole - seen


def test_numbered_records_continue_under_other_captions():
    records = [{"image": png(n), "text": f"photo {n}", "name": f"n{n}"} for n in range(12)]
    for settings in ({"text": "name"}, {"caption": "a {name}"}):
        assert_continues(make(records), functools.partial(make, Source(records, **settings), 3))


def put_parquet(path, numbers):
    import pyarrow.parquet

    rows = [{"image": {"bytes": png(n), "path": None}, "text": f"photo {n}", "id": n} for n in numbers]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("rewritten", [range(11, -1, -1), range(3, 12)], ids=["reordered", "shortened"])
def test_a_rewritten_parquet_shard_needs_a_key(tmp_path, rewritten):
    put_parquet(tmp_path / "0.parquet", range(12))
    numbered = make(tmp_path)
    keyed = make(Source(tmp_path, key="id"))
    take(numbered, 1)
    seen = captions(take(keyed, 1))
    states = saved(numbered), saved(keyed)
    put_parquet(tmp_path / "0.parquet", rewritten)
    with pytest.raises(StateError, match="contents was"):
        make(tmp_path).load_state_dict(states[0])
    with pytest.raises(StateError, match=r"rewritten.*Source\(key=\)"):
        make(tmp_path).load_state_dict(states[0], on_change="continue")
    keyed = make(Source(tmp_path, key="id"))
    keyed.load_state_dict(states[1], on_change="continue")
    assert captions(epochs(keyed)) == Counter(f"photo {n}" for n in rewritten) - seen


def test_parquet_that_is_only_filtered_or_extended_needs_no_key(tmp_path):
    def extended():
        put_parquet(tmp_path / "1.parquet", range(12, 20))
        return make(Source(tmp_path, shards=Shards(where={"id": (3, None)})))

    put_parquet(tmp_path / "0.parquet", range(12))
    assert_continues(make(tmp_path), extended)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data.replace(b"buckets", b"muckets")])
def test_a_damaged_record_is_written_anew_and_never_copied(tmp_path, new_machine, damage):
    records = new_machine()
    make(put_files(tmp_path / "set", range(12))).save_set_records(records)
    (record,) = records.iterdir()
    sound = record.read_bytes()
    record.write_bytes(damage(sound))
    old = make(tmp_path / "set")
    seen = keys(take(old, 2))
    old.save_set_records(tmp_path / "checkpoint")
    state = saved(old)
    put_files(tmp_path / "set", range(1, 12))
    for folder in (records, tmp_path / "checkpoint"):
        new_machine()
        new = make(tmp_path / "set")
        new.load_set_records(folder)
        new.load_state_dict(state, on_change="continue")
        assert keys(epochs(new)) == Counter(f"{n}.png" for n in range(1, 12)) - seen


def test_a_race_in_pythons_parser_does_not_lose_a_record(tmp_path, monkeypatch):
    load = np.load
    calls = itertools.count()

    def racing(file):
        if next(calls) % 2:
            raise SystemError("AST constructor recursion depth mismatch")
        return load(file)

    def smaller():
        loader = make(put_files(tmp_path, range(1, 12)))
        monkeypatch.setattr(np, "load", racing)
        return loader

    assert_continues(make(put_files(tmp_path, range(12))), smaller)
