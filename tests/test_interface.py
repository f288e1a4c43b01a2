"""Released programs must keep working: data/interface.json may grow, and what goes must be in CHANGELOG.md."""

import importlib
import inspect
import json
import re

import pytest

import loaders
from loaders.cli.main import main
from tests.helpers import DATA, run_python

MODULES = ["loaders", "loaders.tokenizers", "loaders.errors"]
MODULES += [f"loaders.compat.{name}" for name in ("everydream", "tim", "interposer")]
METHODS = {"loaders.Loader": ["state_dict", "load_state_dict", "set_epoch", "prepare", "forever"]}
METHODS["loaders.Loader"] += ["save_set_records", "load_set_records", "report"]
METHODS.update({f"loaders.tokenizers.{name}Tokenizer": ["encode", "decode", "tokenize"] for name in ("Simple", "Yttm")})
PINNED = json.loads((DATA / "interface.json").read_text())


def parameters(function):
    """Only plain defaults are spelled out: a settings class may gain fields."""
    described, is_class = [], inspect.isclass(function)  # before Python 3.9, a Dataset's signature is Generic's
    for each in list(inspect.signature(function.__init__ if is_class else function).parameters.values())[is_class:]:
        is_plain = isinstance(each.default, (bool, int, float, str, tuple, type(None)))
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        described.append("*" * (each.kind == each.KEYWORD_ONLY) + each.name + default)
    return described


def python_interface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = [] if module.__name__ == "loaders.errors" or name == "LoaderError" else parameters(value)
            found.update({f"{path}.{each}": parameters(getattr(value, each)) for each in METHODS.get(path, ())})
    return found


def test_names_and_arguments_are_as_pinned():
    assert python_interface() == PINNED["python"]


@pytest.mark.parametrize("command", PINNED["flags"])
def test_flags_are_as_pinned(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert sorted(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) == PINNED["flags"][command]


def test_importing_the_package_loads_nothing_heavy():
    done = run_python("-c", "import sys, loaders.cli.entry; print('torch' in sys.modules, len(loaders.__all__))")
    assert done.stdout == f"False {len(loaders.__all__)}\n", done.stderr
