"""The kernel's tests in C: under the sanitizers, under libFuzzer, and for ARM."""

import platform
import shutil
import subprocess
import sysconfig

import pytest

from tests.helpers import ROOT
from tests.kernel import programs

pytestmark = [pytest.mark.slow, pytest.mark.tooling]
ARM_COMPILER = "aarch64-linux-gnu-gcc"
BINDINGS = [ROOT / "kernel/module.c", *sorted(ROOT.glob("kernel/*/*.c"))]


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    return sorted(path for kind in ("jpeg", "png") for path in programs.write_seeds(kind, folder / kind).iterdir())


@pytest.fixture(scope="module")
def own_results(tmp_path_factory, seeds):
    return output_of(programs.build("gcc", "twins", tmp_path_factory.mktemp("gcc"), "-O3"), *seeds).stdout.split()


@needs("gcc")
def test_each_routine_equals_its_twin_and_every_seed_is_taken(own_results, seeds):
    name, *hashes = own_results
    assert len(hashes) == 1 + len(seeds)
    assert "0" not in hashes
    if platform.system() == "Linux":
        with open("/proc/cpuinfo") as processor:
            assert name == ("avx2" if {"avx2", "bmi2"} <= set(processor.read().split()) else "portable")


@needs("gcc", "clang")
def test_another_compiler_gives_the_same_bytes_under_the_sanitizers(tmp_path, own_results, seeds):
    program = programs.build("clang", "twins", tmp_path, *programs.SANITIZED)
    assert output_of(program, *seeds).stdout.split() == own_results


@needs("gcc", ARM_COMPILER, "qemu-aarch64")
def test_arm_gives_the_same_bytes(tmp_path, own_results, seeds):
    program = programs.build(ARM_COMPILER, "twins", tmp_path, "-O3", "-static")
    assert output_of("qemu-aarch64", program, *seeds).stdout.split() == ["portable", *own_results[1:]]


@needs(ARM_COMPILER)
def test_the_plain_routines_are_vectorised_for_arm():
    assembly = output_of(ARM_COMPILER, "-O3", "-fwrapv", "-S", "-o", "-", ROOT / "kernel" / "plain.c").stdout
    for routine in ("inverse_dct", "blend_rows", "transpose", "unfilter", "enlarge", "ycc_to_rgb"):
        code = assembly.partition(f"\n{routine}:")[2].partition(".cfi_endproc")[0]
        assert sum(map(code.count, (".16b", ".8h", ".4s"))) > 30, routine


@needs("gcc")
@pytest.mark.parametrize("source", BINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_bindings_compile_without_warnings(source):
    headers = ["-isystem", sysconfig.get_path("include")]
    assert not output_of("gcc", *programs.STRICT, *headers, "-fsyntax-only", source).stderr


@needs("clang")
@pytest.mark.parametrize("kind", ["jpeg", "png", "lines"])
def test_a_seeded_round_of_fuzzing(tmp_path, kind):
    corpus = programs.write_seeds(kind, tmp_path / kind)
    flags = ["-seed=1", "-runs=10000", "-timeout=60", f"-artifact_prefix={tmp_path}/"]
    assert "Done 10000 runs" in output_of(programs.build_fuzzer(kind, tmp_path), corpus, *flags).stderr
