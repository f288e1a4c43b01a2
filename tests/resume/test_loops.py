"""Where a loop starts, after one that was left early or only looked at a batch."""

import itertools

import pytest
import torch

from loaders import Loader, get_data
from tests.helpers import dalle_configs, epochs, rows

STEPS = 4  # in an epoch


@pytest.fixture(params=["Loader", "get_data"])
def make(request, folder):
    def make(batch_size=5):
        if request.param == "Loader":
            return Loader(folder, batch_size, image_size=8, drop_last=True, workers=2)
        return get_data(dalle_configs(folder, batch_size=batch_size), None, 8)

    return make


def first(batches, count):
    return list(map(rows, itertools.islice(batches, count)))


def by_epoch(loader, count):
    return [epochs(loader) for _ in range(count)]


def test_a_loop_that_is_left_early_is_followed_by_a_new_epoch(make, caplog):
    loader = make()
    assert [first(loader, 2) for _ in range(4)] == [epoch[:2] for epoch in by_epoch(make(), 4)]
    assert not caplog.text


def test_counting_by_the_loaders_epoch_gives_as_many_short_loops(make):
    loader = make()
    loops = 0
    while loader.epoch < 3:
        first(loader, 2)
        loops += 1
    assert loops == 3


def test_set_epoch_before_each_short_loop_skips_no_epoch(make):
    loader = make()
    for number, epoch in enumerate(by_epoch(make(), 3)):
        loader.set_epoch(number)
        assert first(loader, 1 + number) == epoch[: 1 + number]


def test_a_look_is_free_once_in_each_epoch(make):
    loader = make()
    expected = by_epoch(make(), 3)
    assert first(loader, 1) == expected[0][:1]
    assert loader.epoch == 0
    assert epochs(loader) == expected[0]
    assert [first(loader, 1) for _ in range(3)] == [expected[1][:1], expected[1][:1], expected[2][:1]]


@pytest.mark.parametrize("done", [2, STEPS - 1])
def test_a_look_does_not_undo_a_restore(make, done):
    saved = make()
    first(saved, done)
    loader = make()
    first(loader, 1)
    loader.load_state_dict(saved.state_dict())
    first(loader, 1)
    assert loader.epoch == 0
    assert epochs(loader, 2) == epochs(make(), 2)[done:]


def test_a_look_at_an_epoch_of_one_step_is_free_too(make):
    loader = make(20)
    first(loader, 1)
    assert epochs(loader, 3) == epochs(make(20), 3)


def test_an_epoch_of_one_step_is_no_look_if_the_next_is_named(make):
    loader = make(20)
    for number, epoch in enumerate(by_epoch(make(20), 3)):
        loader.set_epoch(number)
        assert first(loader, 1) == epoch


def test_state_after_a_short_loop_goes_on_with_its_epoch(make):
    loader = make()
    first(loader, 2)
    loader.load_state_dict(loader.state_dict())
    assert epochs(loader) == epochs(make())[2:]


def test_a_run_that_cuts_its_epochs_short_resumes_exactly_and_warns_of_the_state_that_came_too_early(make, caplog):
    live = make()
    loops, states = zip(*[(first(live, 2), live.state_dict()) for _ in range(4)])
    assert len(caplog.records) == 1
    assert "step 2 of epoch 0" in caplog.text
    assert "set_epoch" in caplog.text
    for done, state in enumerate(states):
        restored = make()
        restored.load_state_dict(state)
        if done == 0:
            restored.set_epoch(1)
        for later in range(done + 1, 4):
            assert first(restored, 2) == loops[later]
            assert done == 0 or restored.state_dict() == states[later]
    assert len(caplog.records) == 1


def test_a_run_that_names_its_short_epochs_is_quiet(make, caplog):
    loader = make()
    for epoch in range(3):
        loader.set_epoch(epoch)
        first(loader, 2)
        loader.state_dict()
    assert not caplog.text


def test_a_preview_is_not_taken_for_a_habit_of_cutting_epochs(make):
    loader = make()
    first(loader, 2)
    epochs(loader)
    first(loader, 2)
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (2, 2)


def test_a_run_that_saves_after_its_looks_is_warned_once_and_then_resumes_exactly(make, caplog):
    live = make()
    for epoch in range(3):
        first(live, 1)
        restored = make()
        restored.load_state_dict(live.state_dict())
        whole = epochs(live)
        assert epochs(restored) == (whole if epoch else whole[1:])
    assert len(caplog.records) == 1
    assert "Save state before you look" in caplog.text


def test_a_run_that_only_looks_may_end_after_an_epochs_first_batch(make):
    loader = make()
    first(loader, 1)
    epochs(loader)
    first(loader, 1)
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (1, 1)


@pytest.mark.parametrize("count", [1, 3])
def test_forever_goes_on_where_it_stopped_and_so_does_a_plain_loop(folder, count):
    loader = Loader(folder, 4, image_size=8)
    expected = epochs(Loader(folder, 4, image_size=8), 4)
    assert [step for _ in range(9 // count) for step in first(loader.forever(), count)] == expected[:9]
    assert loader.epoch == 1
    first(loader.forever(), 2)
    assert epochs(loader) == expected[11:12]


def test_a_look_between_two_stretches_of_forever_is_free(folder):
    loader = Loader(folder, 4, image_size=8)
    steps = []
    for _ in range(4):
        steps += first(loader.forever(), 2)
        next(iter(loader))
    assert steps == epochs(Loader(folder, 4, image_size=8), 2)[:8]


def cycled(loader, done):
    """Yields three epochs of six steps, as Lightning does with the shorter of two loaders."""
    for epoch in range(done // 6, 3):
        loader.set_epoch(epoch)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        yield from map(rows, itertools.islice(batches, 6 - max(0, done - 6 * epoch)))


def test_a_loader_that_is_cycled_within_named_epochs_resumes_exactly(make):
    live = make()
    steps, states = zip(*[(step, live.state_dict()) for step in cycled(live, 0)])
    for done in range(1, 13):
        restored = make()
        if done % 6:  # At an epoch's end, Lightning loads no state.
            restored.load_state_dict(states[done - 1])
        assert tuple(cycled(restored, done)) == steps[done:]
    restored.load_state_dict(states[4])
    restored.set_epoch(restored.epoch)
    assert first(restored, 1) == [steps[5]], "naming the epoch undid the restore"


def test_fixed_passes_that_are_left_early_start_again(folder):
    loader = Loader(folder, 4, image_size=8, fixed=True)
    whole = epochs(loader)
    assert [first(loader, count) for count in (2, 1, 1, 3, 6)] == [whole[:count] for count in (2, 1, 1, 3, 6)]


def test_a_rebuilt_loader_that_is_left_early_moves_on_after_one_look(folder):
    original = get_data(dalle_configs(folder), None, 8)
    rebuilt = torch.utils.data.DataLoader(original.dataset, batch_sampler=original.batch_sampler)
    expected = by_epoch(get_data(dalle_configs(folder), None, 8), 2)
    assert [first(rebuilt, 2) for _ in range(3)] == [expected[0][:2], expected[0][:2], expected[1][:2]]


@pytest.mark.tooling
@pytest.mark.parametrize("limit", [1, 2])
def test_lightnings_limit_on_batches_takes_the_start_of_each_epoch(folder, tmp_path, limit):
    lightning = pytest.importorskip("lightning")
    trained = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            trained.append(batch["key"])
            return self.layer(batch["image"].mean()[None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    checkpoint = None
    for max_epochs in (2, 4):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=max_epochs, limit_train_batches=limit, **quiet)
        trainer.fit(Model(), Loader(folder, 4, image_size=8), ckpt_path=checkpoint)
        checkpoint = tmp_path / "last.ckpt"
        trainer.save_checkpoint(checkpoint)
    unbroken = Loader(folder, 4, image_size=8)
    assert trained == [keys for _ in range(4) for keys in [batch["key"] for batch in unbroken][:limit]]


def test_truncation_is_not_judged_by_the_tail_of_a_resumed_epoch(folder, caplog):
    loader = Loader(folder, 4, image_size=8, tokenizer="simple", text_len=2)
    loader.load_state_dict({**loader.state_dict(), "step": len(loader) - 1})
    epochs(loader)
    assert "truncated" not in caplog.text
    epochs(loader)
    assert "truncated" in caplog.text
