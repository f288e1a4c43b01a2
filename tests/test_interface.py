"""Released programs must keep working: data/interface.json may grow, and what goes must be in CHANGELOG.md."""

import importlib
import inspect
import json
import re

import pytest

import loaders
from loaders import diagnostics
from loaders.cli.main import main
from tests.helpers import DATA, run_python

MODULES = ["loaders", "loaders.tokenizers", "loaders.errors", "loaders.diagnostics"]
MODULES += [f"loaders.compat.{name}" for name in ("everydream", "tim", "interposer")]
METHODS = {"loaders.Loader": ["state_dict", "load_state_dict", "set_epoch", "prepare", "forever"]}
METHODS["loaders.Loader"] += ["save_set_records", "load_set_records", "report"]
METHODS.update({f"loaders.tokenizers.{name}Tokenizer": ["encode", "decode", "tokenize"] for name in ("Simple", "Yttm")})
METHODS["loaders.diagnostics.Checkup"] = ["as_dict", "preview", "write"]
METHODS["loaders.diagnostics.CacheItem"] = ["is_stale", "remove"]
# Users read these, and never make one.
RESULTS = [value for value in vars(diagnostics).values() if inspect.isclass(value)]
PINNED = json.loads((DATA / "interface.json").read_text())


def parameters(function):
    """Returns a function's or a constructor's parameters as text.

    Only plain defaults are spelled out, since a settings class may gain fields.
    """
    if inspect.isclass(function):  # Before Python 3.9, a Dataset's own signature is Generic's.
        return parameters(function.__init__)[1:]
    described = []
    for parameter in inspect.signature(function).parameters.values():
        text = parameter.name
        if parameter.kind == parameter.KEYWORD_ONLY:
            text = f"*{text}"
        if isinstance(parameter.default, (bool, int, float, str, tuple, type(None))):
            text += f"={parameter.default!r}"
        elif parameter.default is not parameter.empty:
            text += "=..."
        described.append(text)
    return described


def documented_attributes(cls):
    section = inspect.cleandoc(cls.__doc__).partition("\nAttributes:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    (\w+): ", section, re.MULTILINE)


def python_interface():
    interface = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if value in RESULTS:
                interface[path] = documented_attributes(value)
            elif value.__module__ == "loaders.errors":
                interface[path] = []
            else:
                interface[path] = parameters(value)
            for method in METHODS.get(path, ()):
                interface[f"{path}.{method}"] = parameters(getattr(value, method))
    return interface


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
