"""What `make wine` runs. These tests run on Linux, and start Windows programs."""

import json
import re
import runpy
import shutil
import subprocess
from unittest import mock

import pytest

from loaders import native
from tests.helpers import ROOT, state_details, with_details, write_pairs
from tests.installs.check import IGNORED
from tests.kernel import programs
from tests.kernel.test_programs import own_results, seeds  # noqa: F401
from tests.windows import portable_run
from tests.windows.wine import COMPILER, PYTHON, python, windows_path, wine

# cli/test_cache.py is left out, since a file's access time cannot be set back under Wine 8.
CORE = """
cache/test_faults cache/test_pixels cli/test_check kernel/test_pixels plan/test_buckets plan/test_order_vectors
resume/test_position resume/test_with_every_setting running/test_exclude running/test_processes sources/test_columns
sources/test_folder sources/test_kohya_config sources/test_layouts sources/test_pairs sources/test_records
sources/test_shard_index sources/test_shards sources/test_tables storage/test_headers storage/test_native_files
test_loader test_systems
running/test_collate sources/test_own_sizes fields/test_padding
""".split()  # noqa: SIM905
HEADERS = ["-isystem", PYTHON / "include"]
AS_MICROSOFT = [
    *("--target=x86_64-pc-windows-msvc", "-O2", "-mavx2", "-mbmi2", "-mxsave", "-Wno-language-extension-token"),
    *("-fgnuc-version=4.2.1", "-ffreestanding", "-include", programs.HERE / "as_microsoft.h"),
    *("-idirafter", "/usr/x86_64-w64-mingw32/include"),
]


@pytest.fixture(scope="session")
def mingw_flags():
    with mock.patch("setuptools.setup"):
        return runpy.run_path(str(ROOT / "setup.py"))["FLAGS"]["mingw32"]


@pytest.fixture(scope="session")
def with_kernel(mingw_flags):
    """The variables under which Python for Windows finds this checkout, with both extensions built in it."""
    modules = {"kernel": "images/_kernel", "kernel/storage": "storage/_files", "kernel/text": "_text"}
    for folder, name in modules.items():
        inputs = [*sorted((ROOT / folder).glob("*.c")), PYTHON / "python311.dll"]
        flags = [*programs.STRICT, *mingw_flags, *HEADERS, "-DMS_WIN64", "-shared"]
        subprocess.run([COMPILER, *flags, *inputs, "-o", ROOT / "loaders" / f"{name}.pyd"], check=True)
    return {"PYTHONPATH": windows_path(ROOT)}


def test_the_kernel_from_mingw_gives_linuxs_bytes(tmp_path, mingw_flags, own_results, seeds):  # noqa: F811
    program = programs.build(COMPILER, "twins", tmp_path, *mingw_flags)
    assert wine(f"{program}.exe", *seeds).split() == own_results


def test_so_does_the_code_for_microsofts_compiler(tmp_path, own_results, seeds):  # noqa: F811
    sources = [*(ROOT / "kernel").rglob("*.c"), programs.HERE / "twins.c"]
    flags = [*programs.STRICT, *AS_MICROSOFT, *HEADERS, f"-I{ROOT / 'kernel'}"]
    subprocess.run(["clang", *flags, "-c", *sources], cwd=tmp_path, check=True)
    objects = [f"{source.stem}.o" for source in (*programs.SOURCES, sources[-1])]
    subprocess.run(
        [COMPILER, *objects, "-Wl,--defsym=__chkstk=___chkstk_ms", "-o", "twins.exe"], cwd=tmp_path, check=True
    )
    assert wine(tmp_path / "twins.exe", *seeds).split() == own_results


def test_an_install_with_no_compiler_runs_the_readme_and_the_command(tmp_path):
    source, home = shutil.copytree(ROOT, tmp_path / "source", ignore=IGNORED), tmp_path / "Zoë's work"
    write_pairs(home / "写真 1", 40, damaged={3})
    python("-m", "venv", "--system-site-packages", "--without-pip", windows_path(tmp_path / "venv"))

    def run(program, *arguments):
        return wine(tmp_path / "venv" / "Scripts" / f"{program}.exe", *arguments, cwd=home)

    run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", windows_path(source))
    samples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    (home / "example.py").write_text(next(sample for sample in samples if "demo_folder()" in sample))
    assert "torch.Size([32, 3, 256, 256])" in run("python", "example.py")
    kept = run("python", "-c", "from loaders import demo_folder, native; print(native.routines, demo_folder())")
    assert kept.startswith("off C:\\")
    assert "AppData\\Local\\text-image-loaders" in kept

    timed = ["--input-folder", windows_path(home / "写真 1"), "--steps", "3", "--batch-size", "4", "--json"]
    assert json.loads(run("loaders", *timed, "--worker-processes", "--dataloader-workers", "1"))["samples"] == 12
    (home / "写真 1" / "003.jpg").unlink()
    assert "003.txt" in run("loaders", "check", "写真 1", "--html", "report.html")
    assert "写真 1" in (home / "report.html").read_text()
    assert "headers" in run("loaders", "cache")


def without_place(state):
    """It holds a hash of each source's full path, which here starts with a drive on one side."""
    details = state_details(state)
    details["set"]["sources"] = [[number, *rest] for number, _, *rest in details["set"]["sources"]]
    return with_details(state, details)


def test_keys_pixels_state_and_caches_are_those_of_linux(tmp_path, with_kernel):
    data, ours, theirs = tmp_path / "data sets é", tmp_path / "linux.json", tmp_path / "windows.json"
    portable_run.write_sets(data)
    ours.write_text(json.dumps(linux := portable_run.run(data)))
    python("-m", portable_run.__name__, *map(windows_path, (data, theirs, ours)), **with_kernel)
    windows = json.loads(theirs.read_text())
    assert windows["routines"] == native.routines != "off"
    assert (linux["made"], windows["made"], windows["reused"]) == (12, 0, 12)
    back = portable_run.run(data, windows)
    for name, expected in linux["sets"].items():
        found, rest = windows["sets"][name], expected["steps"][portable_run.STEPS_BEFORE_SAVING :]
        assert found["steps"] == expected["steps"], name
        assert found["resumed"] == back["sets"][name]["resumed"] == rest != [], name
        assert without_place(found["state"]) == without_place(expected["state"]), name


@pytest.mark.parametrize("name", CORE)
def test_the_suites_core(name, with_kernel):
    options = ["-q", "--timeout=400", "--tb=short", "-p", "no:cacheprovider", "-m", "not posix and not tooling"]
    # An error in torch's C++, as for this unknown device, crashes Wine 8 even without this package.
    options += ["--deselect=tests/test_loader.py::test_bad_settings_are_refused_early[settings5-device must be]"]
    print(python("-m", "pytest", *options, f"tests/{name}.py", **with_kernel).splitlines()[-1])
