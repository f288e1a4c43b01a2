"""What training loops expect, on one process: forever(), fixed passes, warnings, and accelerate's ranks."""

import itertools
from types import SimpleNamespace

import pytest

from loaders import Captions, Crop, Loader, Source
from loaders.devices.cpu import HostDevice
from loaders.errors import SettingError, StateError
from tests.helpers import assert_resumes_at_every_step, epochs, rows, write_files, write_pairs
from tests.shards import BUCKETS, write_tars


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("ten"), 10)


def make(source, **settings):
    return Loader(source, 2, **{"image_size": 8, "workers": 2, "crop": Crop(scale=(0.3, 1), flip=0.5), **settings})


def first(batches, count):
    return list(map(rows, itertools.islice(batches, count)))


def test_forever_is_the_epochs_in_one_stream(ten):
    opened = []

    class Counting(HostDevice):
        def epoch(self, feed, start):
            opened.append(start)
            return super().epoch(feed, start)

    assert first(make(ten, device=Counting()).forever(), 15) == epochs(make(ten), 3)
    assert len(opened) == 1


@pytest.mark.parametrize("done", [3, 5, 7])
def test_forever_resumes_exactly(ten, done):
    loader, restored = make(ten), make(ten)
    batches, later = loader.forever(), restored.forever()
    first(batches, done)
    restored.load_state_dict(loader.state_dict())
    assert first(later, 8) == first(batches, 8)


def test_a_new_forever_goes_on_after_the_last_but_a_peek_is_free(ten, caplog):
    loader = make(ten)
    next(iter(loader))
    assert [step for _ in range(5) for step in first(loader.forever(), 3)] == epochs(make(ten), 3)
    assert not caplog.text


@pytest.mark.parametrize("layout", ["folder", "mix"])
def test_fixed_repeats_the_first_epoch(ten, tmp_path, layout):
    source, settings = ten, {"captions": Captions(dropout=0.3)}
    if layout == "mix":
        source = [Source(ten, weight=1), Source(write_tars(tmp_path, 2, 3), weight=2)]
        settings.update(buckets=BUCKETS, rank=1, world_size=2)
    loader, usual = make(source, fixed=True, **settings), make(source, **settings)
    once = epochs(usual)
    assert epochs(loader, 2) == once * 2
    assert epochs(usual) != once
    loader.set_epoch(7)
    assert epochs(loader) == once
    assert loader.epoch == 8


def test_fixed_resumes_but_only_from_fixed_state(ten):
    loader = make(ten, fixed=True)
    assert_resumes_at_every_step(loader, lambda: make(ten, fixed=True), 2)
    with pytest.raises(StateError, match="fixed was the default and is now True"):
        loader.load_state_dict(make(ten).state_dict())
    with pytest.raises(SettingError, match="fixed=True"):
        loader.load_state_dict(loader.state_dict(), on_change="continue")


@pytest.mark.parametrize(("long", "said"), [(1, []), (4, ["40% of the captions so far (4 of 10)"])])
def test_many_truncated_captions_warn_once_with_the_share(tmp_path, caplog, long, said):
    write_files(write_pairs(tmp_path, 10), {f"{n:03d}.txt": "word " * 20 for n in range(long)})
    epochs(make(tmp_path, tokenizer="simple", text_len=10), 3)
    assert [message.partition(" are longer")[0] for message in caplog.messages] == said


def test_truncation_is_no_warning_where_the_tokenizer_allows_no_more(ten, caplog):
    class Letters:
        model_max_length = 4

        def encode(self, text):
            return list(text.encode())

    loader = make(ten, tokenizer=Letters())
    epochs(loader)
    assert loader.stats.truncated == 10
    assert not caplog.text
    epochs(make(ten, tokenizer=Letters(), text_len=3))
    assert "raise text_len" in caplog.text


def test_group_needs_torch_distributed_and_no_numbers(ten):
    with pytest.raises(SettingError, match="init_process_group"):
        make(ten, group=object())
    with pytest.raises(SettingError, match="not both"):
        make(ten, group=object(), rank=0, world_size=2)


@pytest.mark.tooling
def test_ranks_that_share_a_model_get_the_ranks_that_accelerate_gives_a_dataloader():
    accelerate = pytest.importorskip("accelerate")
    from loaders.trainers.accelerated import data_parallel_ranks

    def ranks(process, deepspeed=None, split_batches=False, **sizes):
        """accelerate builds no mesh on a CPU, so this stands in for the Accelerator of one of twelve processes."""
        usual = {"num_processes": 12, "distributed_type": "FSDP", "split_batches": split_batches}
        state = SimpleNamespace(deepspeed_plugin=deepspeed and SimpleNamespace(deepspeed_config=deepspeed))
        config = accelerate.ParallelismConfig(**sizes) if sizes else None
        return data_parallel_ranks(
            SimpleNamespace(process_index=process, parallelism_config=config, state=state, **usual)
        )

    assert [ranks(n, dp_shard_size=3, tp_size=2, cp_size=2) for n in (0, 3, 4, 11)] == [(0, 3), (0, 3), (1, 3), (2, 3)]
    assert ranks(7) == ranks(7, {"zero_optimization": {}}) == (7, 12)
    assert ranks(7, {"tensor_parallel": {"autotp_size": 3}}) == (2, 4)
    with pytest.raises(SettingError, match="group="):
        ranks(0, sp_size=2)
    with pytest.raises(SettingError, match="split_batches"):
        ranks(0, split_batches=True)
