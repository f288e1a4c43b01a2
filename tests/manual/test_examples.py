"""Short runs of the examples, as a user starts them."""

import json
import math
import signal

import pytest
from PIL import Image

from tests.helpers import DOUBLE, run_python, torchrun, write_shapes

pytestmark = pytest.mark.slow


def report_of(done, folder):
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu --batch-size 16", marks=pytest.mark.tooling),
        pytest.param("cuda --batch-size 16", marks=pytest.mark.cuda),
        "ipu --batch-size 8 --gradient-accumulation 2",
    ],
)
def test_dalle_learns_to_follow_captions(tmp_path, poptorch, device):
    flags = f"--device {device} --steps 250 --grid 4 --image-size 64 --cache {tmp_path}/cache --output {tmp_path}"
    path = [DOUBLE] if getattr(poptorch, "IS_DOUBLE", False) else []
    report = report_of(run_python("-m", "examples.dalle", *flags.split(), path=path, OMP_NUM_THREADS="1"), tmp_path)
    assert report["last_loss"] < report["first_loss"] / 2
    assert report["held_out_pairs"] == 54
    assert report["held_out_loss"] < report["held_out_loss_with_shuffled_captions"] / 2
    with Image.open(tmp_path / "samples.png") as grid:
        assert len(grid.getcolors(1 << 24)) > 20


KILLED_AT_STEP_8 = """
import os, runpy, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
steps = iter(range(1, 99))
register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 8 else None)
runpy.run_module("examples.diffusion", run_name="__main__")
"""


@pytest.fixture
def diffusion_flags(tmp_path):
    """An epoch has four steps on one rank, and two on two."""
    pytest.importorskip("diffusers")
    data = write_shapes(tmp_path / "set", [(60, 90), (90, 60)] * 3, damaged={2})
    usual = f"--input-folder {data} --batch-size 2 --checkpoint-every 3"
    return lambda name, steps: f"{usual} --steps {steps} --output {tmp_path / name} --cache {tmp_path / name}c".split()


def weights(folder):
    return (folder / "unet" / "diffusion_pytorch_model.safetensors").read_bytes()


@pytest.mark.tooling
def test_diffusion_killed_and_resumed_ends_with_the_same_weights(diffusion_flags, tmp_path):
    def run(name, *program):
        return run_python(*program, "--cpu", *diffusion_flags(name, 11), OMP_NUM_THREADS="1")

    unbroken = report_of(run("unbroken", "-m", "examples.diffusion"), tmp_path / "unbroken")
    assert run("broken", "-c", KILLED_AT_STEP_8).returncode == -signal.SIGKILL
    resumed = report_of(run("broken", "-m", "examples.diffusion"), tmp_path / "broken")
    assert resumed["resumed_at"] == 6
    assert resumed["losses"] == unbroken["losses"][6:]
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken")


@pytest.mark.tooling
def test_diffusion_resumes_on_two_ranks_with_no_gpu(diffusion_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, steps in (("unbroken", 6), ("broken", 3), ("broken", 6)):
        meeting = tmp_path / f"meeting-{name}-{steps}"
        flags = [*diffusion_flags(name, steps), "--epochs=6", "--gradient-accumulation=3"]
        report = report_of(torchrun(meeting, 2, "-m", "examples.diffusion", *flags), tmp_path / name)
        assert len(list((tmp_path / name).glob("step-*/random_states_*"))) == 2  # ranks that run apart are all rank 0
    # An epoch's two batches make one optimizer step, and the rate reaches 0 with the last.
    assert report["learning_rates"] == pytest.approx([(1 + math.cos(math.pi * n / 6)) / 2000 for n in (4, 5, 6)])
    assert report["resumed_at"] == 3
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken")
