"""The measuring run of `run.py`, with its flags and configs."""

import json
import re
import shutil
import sys

import pytest
import torch

from loaders.cli.config import PRESETS, read_config
from loaders.cli.main import main
from loaders.tokenizers import YttmTokenizer
from tests.helpers import DATA, run_python, write_files, write_pairs


@pytest.fixture
def report(capsys):
    def report(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def failure(capsys):
    def failure(*arguments):
        assert main(list(map(str, arguments))) == 2
        printed = capsys.readouterr()
        assert printed.out == ""
        assert printed.err.startswith("error: ")
        assert printed.err.count("\n") == 1
        return printed.err

    return failure


def test_run_py_with_no_input_loads_the_demo_set(tmp_path):
    done = run_python("run.py", "--device", "cpu", "--steps", "2", XDG_CACHE_HOME=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("the demo set: 512", "samples/s (64 in", "first batch", "step latency", "peak memory", "decode"):
        assert words in done.stdout
    assert len(list(tmp_path.rglob("*.jpg"))) == 512


def test_the_report_says_which_kernel_runs_and_how_to_get_a_faster_one(report, folder, capsys, monkeypatch):
    flags = ["--input-folder", str(folder), "--batch-size=2", "--steps=1"]
    figures = report(*flags)
    assert figures["kernel"] in ("avx2", "portable")
    assert figures["kernel_advice"] is None
    assert report("--generated-data", "--steps=1")["kernel"] is None
    monkeypatch.setenv("LOADERS_KERNEL", "off")
    assert main(flags) == 0
    assert re.search("NO NATIVE KERNEL.*\nfaster +unset LOADERS_KERNEL", capsys.readouterr().out)


def test_a_folder_name_that_the_terminal_cannot_show(tmp_path):
    folder = write_pairs(tmp_path / "café", 2)
    done = run_python("run.py", "--input-folder", folder, "--batch-size=2", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "caf\\xe9" in done.stdout, done.stderr


def test_the_layout_is_named_and_can_be_chosen(report, tmp_path):
    write_pairs(tmp_path / "set" / "3_cat", 2)
    write_files(tmp_path, {"run.yml": "input_folder: set\nlayout: kohya\nerror_budget: 0.5\nbatch_size: 2\n"})
    for flags, expected in {(): ("kohya", 6), ("--layout", "sidecar"): ("sidecar", 2)}.items():
        figures = report("--config", tmp_path / "run.yml", *flags)
        assert (figures["layout"], figures["samples"]) == expected


def test_the_report_adds_up(report, tmp_path):
    write_pairs(tmp_path, 12, damaged={1})
    figures = report(
        "bench", "--device=cpu", "--input-folder", tmp_path, "--batch-size=4", "--image-size=8", "--epochs=2"
    )
    assert (figures["device"], figures["backend"], figures["data"]) == ("cpu", "cpu", "folder")
    assert (figures["steps"], figures["samples"], figures["replaced"], figures["image_shape"]) == (6, 24, 2, [3, 8, 8])
    assert figures["samples_per_second"] == pytest.approx(24 / figures["seconds"])


def test_ipu_without_the_sdk_runs_on_the_host_and_says_so(report, folder, no_poptorch, capsys):
    arguments = ["--device", "ipu", "--config", "L16_CLIP_vocab", "--input-folder", str(folder), "--steps", "3"]
    figures = report(*arguments)
    assert (figures["device"], figures["backend"], figures["dtype"]) == ("ipu", "host", "float16")
    assert (figures["batch_size"], figures["samples"]) == (15, 45)
    assert "no IPU was used" in figures["note"]
    assert main(arguments) == 0
    assert "ran on the host" in capsys.readouterr().out


@pytest.mark.parametrize("asynchronous", ["True", "false"])
def test_ipu_with_the_sdk(report, folder, poptorch, asynchronous):
    flags = ["--input-folder", folder, "--async-dataloader", asynchronous, "--byteio", "True", "--steps=13"]
    figures = report("--device=ipu", "--config=unit_test", *flags)
    assert (figures["backend"], figures["samples"], figures["dtype"]) == ("poptorch", 26, "uint8")
    assert figures["stage_seconds"]["decode"] > 0


@pytest.mark.parametrize("kind", ["generated", "synthetic"])
def test_made_up_data_is_labelled(report, capsys, kind):
    assert report(f"--{kind}-data", "--steps=2")["data"] == kind
    assert main([f"--{kind}-data", "--steps=2"]) == 0
    assert f"s, {kind} data)" in capsys.readouterr().out


def test_flags_beat_the_file(report, tmp_path, folder):
    shutil.copy(DATA / "yttm.model", tmp_path)
    text = "\ufeffbatch-size: 010\r\nimage_size: '8'\r\nbyteio: yes\r\nsynthetic_data: true\r\nbpe_path: yttm.model\r\n"
    config = write_files(tmp_path, {"mine.yml": text + "steps: 1\r\nepochs:\r\n"}) / "mine.yml"
    names = ("batch_size", "dtype", "data", "steps")
    from_file = report("--config", config)
    assert [from_file[name] for name in names] == [10, "uint8", "synthetic", 1]
    overridden = report("--config", config, "--batch-size=2", "--fp16", "--input-folder", folder, "--epochs=1")
    assert [overridden[name] for name in names] == [2, "float16", "folder", 11]


def test_presets_have_mini_dalles_batch_shapes():
    factors = ("batch_size", "gradient_accumulation", "replication_factor", "device_iterations")
    combined = {name: torch.tensor([read_config(name)[key] for key in factors]).prod() for name in PRESETS}
    assert combined == {"unit_test": 2, "L16_CLIP_vocab": 15, "L16": 16384, "L16_POD16": 16384, "L16_POD64": 16384}


@pytest.mark.parametrize(
    "text, words",
    [
        ("fp16: true\nbatch_sise: 2", "line 2: unknown key 'batch_sise'; did you mean 'batch_size'?"),
        ("steps: 1\nsteps: 2", "line 2: steps is set twice"),
        ("steps: 1.5", "line 1: steps must be a whole number"),
        ("steps: [1]", "single value"),
        ("fp16: maybe", "true or false"),
        ("steps: 1\n\tfp16: true", "line 2: not valid YAML"),
        ("steps:\xa01", "no-break space"),
        ("- 1", "must hold lines"),
        ("", "must hold lines"),
        (b"# it\x92s\nsteps: 1", "save it as UTF-8"),
    ],
)
def test_bad_config_files(failure, tmp_path, text, words):
    message = failure("--config", write_files(tmp_path, {"bad.yml": text}) / "bad.yml")
    assert "bad.yml" in message
    assert words in message


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("--device cuda", "no CUDA GPU"),
        ("--device tpu", "one of ipu, cuda, cpu, auto"),
        ("--batchsize 2", "did you mean '--batch-size'"),
        ("--steps 0", "--steps must be"),
        ("--config L61", "neither a file nor a preset"),
        ("--input-folder nowhere", "nowhere does not exist"),
        ("--generated-data --synthetic-data", "choose one"),
        ("--device ipu --config L16", "gradient accumulation 8192 = 16384. This is the demo set"),
    ],
)
def test_bad_flags(failure, monkeypatch, no_poptorch, arguments, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert words in failure(*arguments.split())


def test_train_tokenizer_never_overwrites_unasked(failure, folder, tmp_path, capsys):
    output = tmp_path / "bpe.model"
    arguments = ["train-tokenizer", "--input-folder", str(folder), "--output", str(output)]
    assert main([*arguments, "--vocab-size=50"]) == 0
    assert "50 ids" in capsys.readouterr().out
    assert "--force" in failure(*arguments)
    tokenizer = YttmTokenizer(output)
    assert tokenizer.vocab_size == 50
    assert len(tokenizer.encode("a photo")) == 2
    assert main([*arguments, "--force", "--vocab-size=40"]) == 0
    assert YttmTokenizer(output).vocab_size == 40


def test_prepare_fills_the_cache_that_a_run_then_uses(report, capsys, tmp_path):
    write_pairs(tmp_path / "set", 8, damaged={1})
    write_files(tmp_path, {"run.yml": "input_folder: set\ncache: cache\nimage_size: 64\nbatch_size: 4\ndevice: cpu\n"})
    assert main(["prepare", "--config", str(tmp_path / "run.yml"), "--cache-budget", "40kB"]) == 1
    printed = capsys.readouterr().out
    assert "3 entries made" in printed
    assert "4 left out" in printed
    assert "001.jpg" in printed
    done = report("prepare", tmp_path / "set", "--cache", tmp_path / "cache", "--image-size=64", "--worker-processes")
    assert (done["made"], done["reused"], list(done["damaged"])) == (4, 3, ["001.jpg"])
    figures = report("--config", tmp_path / "run.yml")
    assert figures["cached"] == figures["samples"] == 8


@pytest.mark.parametrize("flags", [[], ["--buckets"]])
def test_prepare_takes_a_config_of_an_ipu_run(report, folder, tmp_path, no_poptorch, flags):
    flags = [*flags, "--config=L16", "--device=ipu", "--cache", tmp_path, "--dataloader-workers=1"]
    assert report("prepare", folder, *flags)["made"] == 22


def test_prepare_with_buckets_or_a_loader_of_ones_own(report, folder, tmp_path, monkeypatch):
    assert report("prepare", folder, "--cache", tmp_path, "--buckets", "--image-size=128")["made"] == 22
    settings = f"{str(folder)!r}, 5, image_size=128, buckets=True, cache={str(tmp_path)!r}"
    write_files(tmp_path, {"my_data.py": f"import loaders\nprint(1)\ndef train(): return loaders.Loader({settings})\n"})
    monkeypatch.chdir(tmp_path)
    assert report("prepare", "--loader", "my_data:train")["reused"] == 22


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["prepare"], "needs --cache"),
        (["prepare", "--cache=c", "--generated-data"], "nothing to prepare"),
        (["prepare", "--loader=os:getcwd"], "must return a Loader, not str"),
        (["prepare", "--loader=os:getcwd", "--image-size=8"], "takes no --image-size"),
        (["prepare", "--loader=data.py"], "MODULE:FUNCTION"),
        (["--cache-budget=1GB"], "needs --cache"),
        (["--cache=c", "--cache-budget=big"], "200GB"),
        (["--step-time=0"], "250ms"),
        (["--step-python=0.5"], "needs --step-time"),
    ],
)
def test_bad_cache_and_step_flags(failure, arguments, words):
    assert words in failure(*arguments)


def test_step_time_in_a_real_run(capsys, folder):
    flags = ["--device=cpu", "--batch-size=4", "--step-time=1ms", "--step-python=0.5"]
    assert main(["--input-folder", str(folder), *flags]) == 0
    printed = capsys.readouterr().out
    assert "of the time, with steps of 1 ms" in printed
    assert "\nchange " in printed


def test_a_module_that_changes_the_working_folder(folder, tmp_path, monkeypatch, capsys):
    module = f"""
import os
from loaders import Loader
os.chdir({str(folder)!r})
def loader():
    return Loader(".", 4, image_size=8, cache={str(tmp_path / "cache")!r})
def layout(path):
    return [{{"image": "000.jpg", "caption": "a"}}]
"""
    write_files(tmp_path, {"moves.py": module, "moves_too.py": module})
    monkeypatch.chdir(tmp_path)
    assert main(["prepare", "--loader", "moves:loader"]) == 0
    assert "22 entries made" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    assert main(["check", str(folder), "--layout", "moves_too:layout", "--html", "page.html"]) == 0
    assert (tmp_path / "page.html").exists()
    assert str(tmp_path) not in sys.path
