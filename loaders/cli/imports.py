"""A user's own code, named in a flag as MODULE:FUNCTION."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from typing import Any, Callable, Iterator

from loaders.errors import LoaderError, SettingError

_added_folders: list[str] = []  # what `import_function` has put on sys.path


class UserCodeError(LoaderError):
    """The user's code has raised an exception. That is this one's cause, and is shown with its traceback."""


@contextlib.contextmanager
def _naming_errors(what: str) -> Iterator[None]:
    """Names the user's code in what it raises. Our own errors pass, since their messages say all that is needed."""
    try:
        yield
    except (LoaderError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


def import_function(flag: str, name: str) -> Any:
    """Returns the function that a flag names as MODULE:FUNCTION.

    The current folder goes on `sys.path` and stays there, for later imports and for worker processes.
    """
    module, _, function = name.partition(":")
    if not (function.isidentifier() and all(module.split("."))) or module.endswith(".py"):
        raise SettingError(f"{flag} must be MODULE:FUNCTION, such as train:main for main() in train.py, not {name!r}")
    _added_folders.append(os.getcwd())
    sys.path.append(_added_folders[-1])
    with _naming_errors(f"importing {module} for {flag}"):
        try:
            imported = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):  # Otherwise it is one that the user's module imports.
                raise SettingError(f"{flag} {name} cannot be imported: {error}") from error
            raise
    if not hasattr(imported, function):
        raise SettingError(f"{flag} {name} cannot be imported: {module} has no {function!r}")
    value = getattr(imported, function)
    if not callable(value):
        raise SettingError(f"{flag} {name} must be a function, not {type(value).__name__}")
    return value


def restore_search_path() -> None:
    """Takes the current folder off the path again, at the command's end."""
    while _added_folders:
        with contextlib.suppress(ValueError):  # The user's module may have replaced sys.path.
            sys.path.remove(_added_folders.pop())


def users_loader(name: str) -> Any:
    """Calls the named function, and returns its loader: a `Loader`, or what `get_data` returns."""
    make = import_function("--loader", name)
    if not _accepts(make):
        raise SettingError(f"--loader {name} is called with no arguments, so give each of its own a default")
    with _naming_errors(f"--loader {name}"):
        loader = make()
    if not (hasattr(loader, "prepare") and hasattr(type(loader), "stats")):
        raise SettingError(f"--loader {name} must return a Loader, not {type(loader).__name__}")
    return loader


def users_step(name: str) -> Callable[[Any], object]:
    """Returns the training step: the named function if it takes a batch, or else what it returns."""
    step = import_function("--model", name)
    what = f"--model {name}"
    # A torch module seems to take any arguments, also none, and yet it is the step itself.
    is_model = not inspect.isfunction(step) and _accepts(step, "batch")
    makes_the_step = _accepts(step) and not is_model
    if makes_the_step:
        with _naming_errors(what):
            step = step()
    if not (callable(step) and _accepts(step, "batch")):
        raise SettingError(f"{what} must take one batch, or take nothing and return a function that does")
    return _naming_errors(what)(step)


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    """Returns whether a function's signature allows a call with these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-ins do not tell.
        pass
    return True
