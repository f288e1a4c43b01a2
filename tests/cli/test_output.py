"""What the command prints keeps users' text as text, and what it writes is as private as their data."""

import stat

import pytest

from loaders.cli.main import main
from tests.helpers import write_files, write_pairs
from tests.shards import write_tars

pytestmark = pytest.mark.posix

CLEAR = "\x1b[2J"


@pytest.mark.parametrize(
    "command",
    [
        "train-tokenizer --input-folder set@ --vocab-size 30 --output a@.model",
        "train-tokenizer --input-folder set@ --output absent@/a.model",
        "check set@ --deep --html a@.html",
        "prepare set@ --cache cache@ --image-size 8 --error-budget 1",
        "cache set@",
        "--input-folder set@ --cache cache@ --image-size 8 --batch-size 2 --device cpu --error-budget 1",
        "--generated-data --input-folder set@ --steps 1 --device cpu --config a@.yml",
        "--unknown@",
    ],
)
def test_control_characters_in_a_path_are_spelled_out(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / f"set{CLEAR}", 4, damaged={1})
    main(command.replace("@", CLEAR).split())
    printed = "".join(capsys.readouterr())
    assert "\\x1b[2J" in printed
    assert "\x1b" not in printed


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("closed, mode", [(None, 0o644), (".", 0o600), ("001.jpg", 0o600), ("001.txt", 0o600)])
def test_a_page_and_a_tokenizer_are_no_more_readable_than_the_dataset(public, closed, mode):
    dataset = write_pairs(public / "set", 3)
    if closed:
        (dataset / closed).chmod(0o700)
    main(["check", str(dataset), "--html", str(public / "a.html")])
    main(["train-tokenizer", f"--input-folder={dataset}", f"--output={public}/a.model", "--vocab-size=30"])
    assert mode_of(public / "a.html") == mode
    assert mode_of(public / "a.model") == mode


def test_a_page_on_a_private_shard_is_private(public):
    (write_tars(public / "set", 1, 2) / "000.tar").chmod(0o600)
    main(["check", str(public / "set"), "--html", str(public / "a.html")])
    assert mode_of(public / "a.html") == 0o600


@pytest.mark.parametrize("flags", ["set.csv", "set --key stem --join set.csv --columns score"])
def test_a_page_on_a_private_table_is_private(public, monkeypatch, flags):
    write_pairs(public / "set", 1)
    monkeypatch.chdir(write_files(public, {"set.csv": "image,stem,caption,score\nset/000.jpg,000,a secret,3\n"}))
    (public / "set.csv").chmod(0o600)
    main(["check", *flags.split(), "--html", "a.html"])
    assert mode_of(public / "a.html") == 0o600
