"""A user's own code, named in a flag as MODULE:FUNCTION."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from typing import Any, Callable, Iterator

from loaders.cache.prepare import Preparable
from loaders.errors import LoaderError, SettingError

_added_folders: list[str] = []


class UserCodeError(LoaderError):
    """Its cause was raised by the user's code, and is shown with its traceback."""


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Names the user's code in what it raises. Our own errors pass, since their messages say all that is needed."""
    try:
        yield
    except (LoaderError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


def import_function(flag: str, name: str) -> Any:
    """Returns the function. The current folder stays on the path, for later imports and for worker processes."""
    module, _, function = name.partition(":")
    if not (function.isidentifier() and all(module.split("."))) or module.endswith(".py"):
        raise SettingError(f"{flag} must be MODULE:FUNCTION, such as train:main for main() in train.py, not {name!r}")
    _added_folders.append(os.getcwd())
    sys.path.append(_added_folders[-1])
    with users_code(f"importing {module} for {flag}"):
        try:
            imported = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):  # Otherwise it is one that the user's module imports.
                raise SettingError(f"{flag} {name} cannot be imported: {error}") from error
            raise
    if not hasattr(imported, function):
        raise SettingError(f"{flag} {name} cannot be imported: {module} has no {function!r}")
    if not callable(found := getattr(imported, function)):
        raise SettingError(f"{flag} {name} must be a function, not {type(found).__name__}")
    return found


def restore_search_path() -> None:
    """Takes the current folder off the path again, at the command's end."""
    while _added_folders:
        with contextlib.suppress(ValueError):  # The user's module may have replaced sys.path.
            sys.path.remove(_added_folders.pop())


def users_loader(name: str) -> Preparable:
    make = import_function("--loader", name)
    if not _accepts(make):
        raise SettingError(f"--loader {name} is called with no arguments, so give each of its own a default")
    with users_code(f"--loader {name}"):
        loader = make()
    if not isinstance(loader, Preparable):
        raise SettingError(f"--loader {name} must return a Loader, not {type(loader).__name__}")
    return loader


def users_step(name: str) -> Callable[[Any], object]:
    """Returns the training step: the named function if it takes a batch, or else what it returns."""
    step = import_function("--model", name)
    what = f"--model {name}"
    if _accepts(step) and (inspect.isfunction(step) or not _accepts(step, "batch")):  # A model takes any arguments.
        with users_code(what):
            step = step()
    if not (callable(step) and _accepts(step, "batch")):
        raise SettingError(f"{what} must take one batch, or take nothing and return a function that does")

    def guarded(batch: Any) -> object:
        with users_code(what):
            return step(batch)

    return guarded


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-ins do not tell.
        pass
    return True
