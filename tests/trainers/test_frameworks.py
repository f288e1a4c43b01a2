"""transformers' `Trainer`, Lightning and accelerate on one process. Tests with real ranks are in other files."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from loaders import Crop, Loader, Source
from loaders.errors import SettingError, StateError
from tests.frameworks import QUIET, as_numbers, trainer_for
from tests.helpers import encoded, epochs, picture, rows, take, write_files

pytestmark = pytest.mark.tooling


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    jpeg = encoded(picture(16, 24))
    files = {f"{n:02}.{kind}": each for n in range(20) for kind, each in (("jpg", jpeg), ("txt", f"photo {n}"))}
    return write_files(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def make(photos, count=10, batch_size=2, **settings):
    return Loader(Source(photos, limit=count), batch_size, **{"image_size": 8, "workers": 1, **settings})


def numbered(photos, *arguments, **settings):
    return make(photos, *arguments, collate_fn=as_numbers, **settings)


def trained(loader, folder, checkpoint=None, validation=None, **arguments):
    trainer = trainer_for(loader, validation, folder, **{"save_steps": 1, **arguments})
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return trainer.model.seen


@pytest.mark.parametrize(
    "arguments, done",
    [
        ({}, {1: 1, 4: 4, 5: 5, 7: 7}),
        ({"gradient_accumulation_steps": 2, "restore_callback_states_from_checkpoint": True}, {1: 2, 3: 5, 5: 9}),
    ],
)
def test_the_trainer_resumes_with_the_next_batch_and_reads_no_earlier_one(photos, tmp_path, arguments, done):
    arguments = {"num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 2, **arguments}
    validation = numbered(photos, 4, fixed=True)
    whole = trained(numbered(photos, seed=3), tmp_path, None, validation, **arguments)
    plain = numbered(photos, seed=3)
    assert [numbers for numbers, *_ in whole] == [batch["numbers"].tolist() for _ in range(2) for batch in plain]
    for checkpoint, steps in done.items():
        loader = numbered(photos)
        assert trained(loader, tmp_path, checkpoint, validation, **arguments) == whole[steps:]
        assert loader.stats.samples == 2 * (10 - steps)


def test_a_checkpoint_without_state_resumes_by_the_trainers_count(photos, tmp_path):
    loader = numbered(photos)
    whole = trained(loader, tmp_path, max_steps=9)
    path = tmp_path / "checkpoint-7" / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["LoaderState"]
    path.write_text(json.dumps(state))
    assert trained(loader, tmp_path, 7, max_steps=9) == whole[7:]
    again = trained(numbered(photos), tmp_path, 7, max_steps=9, ignore_data_skip=True)
    assert [numbers for numbers, *_ in again] == [numbers for numbers, *_ in whole[5:7]]


@pytest.mark.parametrize("count", [6, 16])
def test_the_trainer_refuses_changed_data_unless_the_loader_is_told_to_continue(photos, tmp_path, count):
    before = [n for numbers, *_ in trained(numbered(photos), tmp_path, max_steps=7)[5:] for n in numbers]
    with pytest.raises(StateError, match="pass on_change= to the Loader"):
        trained(numbered(photos, count), tmp_path, 7, max_steps=30)
    steps = trained(numbered(photos, count, on_change="continue"), tmp_path, 7, max_steps=30, save_steps=99)
    after = [n for numbers, *_ in steps for n in numbers]
    left = sorted(set(range(count)) - set(before))
    assert sorted(after[: len(left)]) == left
    assert sorted(after[len(left) :][:count]) == list(range(count))


@pytest.mark.parametrize("stated", [3, 8])
def test_evaluation_weighs_each_sample_alike_whatever_batch_size_the_trainer_assumes(photos, tmp_path, stated):
    trainer = trainer_for(None, numbered(photos, 10, 3, fixed=True), tmp_path, per_device_eval_batch_size=stated)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(4.5)
    assert sorted(trainer.predict(None).predictions.tolist()) == list(range(10))


def lightning_run(**settings):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.seen = {"fit": [], "validate": [], "test": []}

        def training_step(self, batch):
            self.seen["fit"].append(list(map(rows, batch)) if isinstance(batch, list) else rows(batch))
            return self.layer(torch.ones(1)).sum()

        def validation_step(self, batch):
            self.seen["validate"].append(rows(batch))
            self.log("rows", float(len(batch["key"])))

        def test_step(self, batch):
            self.seen["test"].append(rows(batch))

        def predict_step(self, batch):
            return rows(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return lightning.Trainer(accelerator="cpu", **{**QUIET, **settings}), Model()


def test_lightning_fits_validates_tests_and_predicts(photos):
    validation = make(photos, 5, fixed=True)
    once = epochs(validation)
    trainer, model = lightning_run(max_epochs=2)
    trainer.fit(model, make(photos), validation)
    assert trainer.validate(model, validation, verbose=False) == [{"rows": pytest.approx(9 / 5)}]
    trainer.test(model, validation, verbose=False)
    assert model.seen == {"fit": epochs(make(photos), 2), "validate": once[:2] + once * 3, "test": once}
    assert trainer.predict(model, validation) == once


@pytest.mark.parametrize("count", [1, 2])
def test_overfitting_repeats_its_batches_only_while_lightning_drives(photos, count):
    loader, usual = (make(photos, crop=Crop(random=True)) for _ in range(2))
    trainer, model = lightning_run(max_epochs=3, overfit_batches=count)
    trainer.fit(model, loader, make(photos, 6))
    assert model.seen["fit"] == epochs(usual)[:count] * 3
    loader.set_epoch(5)
    usual.set_epoch(5)
    assert epochs(loader) == epochs(usual)


@pytest.mark.parametrize("shorter", [4, 6])
def test_lightning_resumes_a_cycled_loader_from_every_checkpoint(photos, tmp_path, shorter):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(checkpoint=None, **settings):
        trainer, model = lightning_run(max_epochs=3, **settings)
        trainer.fit(model, [make(photos), make(photos, shorter)], ckpt_path=checkpoint)
        return model.seen["fit"]

    saving = {"save_top_k": -1, "auto_insert_metric_name": False}
    savers = [ModelCheckpoint(tmp_path, "step-{step}", every_n_train_steps=1, **saving)]
    savers.append(ModelCheckpoint(tmp_path, "epoch-{step}", every_n_epochs=1, **saving))
    whole = fit(callbacks=savers, enable_checkpointing=True)
    first_pass = Counter(row["key"] for _, step in whole[5 : 5 + shorter // 2] for row in step)
    assert len(whole) == 15
    assert len(first_pass) == shorter
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert fit(path) == whole[int(path.stem.partition("-")[2]) :], path.name


def test_lightning_loads_state_with_the_loaders_own_on_change(photos, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=2)
    trainer, first = lightning_run(max_steps=2, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(first, make(photos))
    trainer, second = lightning_run(max_epochs=1)
    trainer.fit(second, make(photos, 14, on_change="continue"), ckpt_path=tmp_path / "saved.ckpt")
    keys = [row["key"] for step in first.seen["fit"] + second.seen["fit"] for row in step]
    assert len(keys) == len(set(keys)) == 14
    for settings in ({"on_change": "ignore"}, {"on_change": "continue", "fixed": True}):
        with pytest.raises(SettingError, match="on_change|fixed=True"):
            make(photos, **settings)


def accelerator():
    return pytest.importorskip("accelerate").Accelerator(cpu=True)


def test_accelerate_skips_batches_without_reading_them_and_never_twice(photos):
    from accelerate import skip_first_batches

    whole = epochs(make(photos), 2)
    loader, before = make(photos), torch.get_rng_state()
    skipping = skip_first_batches(loader, 3)
    assert len(skipping) == 2
    assert epochs(skipping) + epochs(loader) == whole[3:]
    assert loader.stats.samples == 14
    assert torch.get_rng_state().equal(before)

    saved, restored = make(photos), make(photos)
    batches = iter(saved)
    next(batches), next(batches)
    restored.load_state_dict(saved.state_dict())
    assert epochs(skip_first_batches(restored, 2)) == whole[2:5]
    with pytest.raises(TypeError, match="no single items"):
        next(iter(torch.utils.data.DataLoader(loader.dataset)))


def positions_after_loading(photos, folder, counts):
    fresh = accelerator()
    loaders = [make(photos, count, device=fresh) for count in counts]
    fresh.load_state(folder)
    return [loader.state_dict()["step"] for loader in loaders]


def test_a_rebuilt_loader_takes_its_forerunners_place_in_checkpoints(photos, tmp_path):
    running = accelerator()
    loader, other = make(photos, device=running), make(photos, 6, device=running)
    next(other.forever())
    for _ in range(3):
        state = json.loads(json.dumps(loader.state_dict()))
        next(loader.forever())
        loader.state_dict()
        loader = make(photos, device=running, exclude=["07.jpg"])
        loader.load_state_dict(state)
        next(loader.forever())
    running.save_state(tmp_path)
    running.load_state(tmp_path)
    assert positions_after_loading(photos, tmp_path, [10, 6]) == [3, 1]


def test_a_loader_that_lends_its_state_and_goes_on_stays_in_checkpoints(photos, tmp_path):
    running = accelerator()
    loader, twin = make(photos, device=running), make(photos, device=running)
    running.save_state(tmp_path / "alike")
    running.load_state(tmp_path / "alike")
    batches = iter(loader)
    next(batches)
    twin.load_state_dict(loader.state_dict())
    next(batches)
    running.save_state(tmp_path / "apart")
    assert positions_after_loading(photos, tmp_path / "apart", [10, 10]) == [2, 1]


@pytest.mark.parametrize("given, expected", [("auto", 3), (7, 7)])
def test_deepspeeds_micro_batch_is_the_training_loaders(photos, monkeypatch, given, expected):
    running, config = accelerator(), {"train_micro_batch_size_per_gpu": given}
    plugin = SimpleNamespace(deepspeed_config=config)
    monkeypatch.setattr(type(running.state), "deepspeed_plugin", plugin)
    for batch_size, fixed in ((5, True), (3, False), (4, False), (6, True)):
        make(photos, batch_size=batch_size, fixed=fixed, device=running)
    assert config == {"train_micro_batch_size_per_gpu": expected}


def test_a_restore_after_a_change_overrules_a_scripts_count_of_skipped_batches(photos):
    from accelerate import skip_first_batches

    saved = make(photos, 20)
    seen = [row["key"] for step in take(saved, 4) for row in step]
    for on_change, count in (("continue", 12), ("next_epoch", 20)):
        loader = make(photos, 20, 4, on_change=on_change)
        loader.load_state_dict(saved.state_dict())
        keys = {key for batch in skip_first_batches(loader, 4) for key in batch["key"]}
        assert len(keys) == count
        assert len(keys | set(seen)) == 20


def test_a_loader_may_serve_the_trainer_for_evaluation_alone(photos, tmp_path):
    usual = torch.utils.data.DataLoader([{"caption": "1"}] * 4, 2, collate_fn=as_numbers)
    assert len(trained(usual, tmp_path, None, numbered(photos), max_steps=2, eval_strategy="steps", eval_steps=1)) == 2
    assert (tmp_path / "checkpoint-2").is_dir()


def test_a_script_may_set_what_it_would_set_on_a_data_loader(photos):
    loader = make(photos)
    loader.num_batches, loader.num_samples, loader.dataset, loader.drop_last = 1, 2, "mine", True
    assert (loader.num_batches, loader.num_samples, loader.dataset, len(epochs(loader))) == (1, 2, "mine", 5)
