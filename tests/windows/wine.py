"""python -m tests.windows.wine [REQUIREMENT...]

Sets up Python for Windows in .venv-wine, with the package's requirements and any others, such as "numpy<2".
"""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT

HOME = ROOT / ".venv-wine"
PYTHON = HOME / "python"
SITE = PYTHON / "Lib" / "site-packages"
COMPILER = "x86_64-w64-mingw32-gcc"
_TOOLS = {"wine": "wine and wine64", COMPILER: "gcc-mingw-w64-x86-64", "clang": "clang", "micromamba": "micromamba"}
_BESIDES = ["torch==2.9.1", "pip", "pytest-timeout", "setuptools"]  # This torch is known to start under Wine 8.


def windows_path(path):
    """Wine shows this machine's files as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


def wine(*command, cwd=ROOT, **variables):
    """Its output, through pipes, since Python under Wine cannot use a terminal or a file that it inherits."""
    environment = {
        **{
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST", "XDG", "PIP"))
        },
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEPATH": windows_path(PYTHON / "Library" / "bin"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",  # no dialogs, and Microsoft's own C library
        "KMP_AFFINITY": "disabled",
        "LC_ALL": "C.UTF-8",
        **variables,
    }
    done = subprocess.run(
        ["wine", *map(str, command)], cwd=cwd, env=environment, input=b"", capture_output=True, timeout=900
    )
    output = done.stdout.decode("cp1252", "replace").replace("\r\n", "\n")
    assert done.returncode == 0, f"{output[-20000:]}\n{done.stderr.decode('cp1252', 'replace')[-5000:]}"
    return output


def python(*arguments, **settings):
    return wine(PYTHON / "python.exe", *arguments, **settings)


def set_up(requirements):
    if missing := [package for tool, package in _TOOLS.items() if not shutil.which(tool)]:
        sys.exit(f"error: first install {', '.join(missing)}")
    if not (PYTHON / "python.exe").exists():
        create = ["micromamba", "create", "-qy", "-p", PYTHON, "--platform", "win-64", "-c", "conda-forge"]
        subprocess.run([*create, "python=3.11"], check=True)
        shutil.rmtree(PYTHON / "lib", ignore_errors=True)  # It is made for Linux, and would hide Lib.
    if not (HOME / "prefix").exists():
        wine("winecfg", "-v", "win10")
    # pip would read the requirements' conditions for Linux.
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--target", SITE]
    install += ["--python-platform", "windows", "--python-version", "3.11", "-r", "setup.py", "--extra", "test"]
    subprocess.run([*install, *_BESIDES, *requirements], cwd=ROOT, check=True)


if __name__ == "__main__":
    set_up(sys.argv[1:])
