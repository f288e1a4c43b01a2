"""python tests/installs/check.py VENV

Installs the wheel into VENV, which must be new, and tries it outside the checkout. Then the same from a git URL, with
and without a compiler, and for each extra, each in an environment that sees nothing but VENV's packages. VENV keeps the
plain dependencies.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
NAME = "text-image-loaders"
TRIED_BY_THE_SUITE = {"dev", "test"}
VARIABLES = {"no-compiler": {"CC": "no-such-compiler"}}
IGNORED = shutil.ignore_patterns(".*", "*.egg-info", "*.so", "*.pyd", "__pycache__", "build", "dist", "runs")


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env={**environment, **variables}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"failed: {' '.join(done.args)}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}")
    return done.stdout.strip()


def site_packages(python):
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))


def probe(python, scratch, *names):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        run(python, scratch / "probes" / "probes.py", scratch / "source", *names, cwd=folder)


def in_own_environment(base, scratch, label, requirement, *probes):
    venv.create(scratch / label, symlinks=True)
    python = scratch / label / "bin" / "python"
    (site_packages(python) / "base.pth").write_text(f"{site_packages(base)}\n")
    run(python, "-m", "pip", "install", "--no-compile", requirement, cwd=scratch, **VARIABLES.get(label, {}))
    probe(python, scratch, *probes)
    shutil.rmtree(scratch / label)
    print(f"{label}: works", flush=True)


def extras_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"loaders"}
        (metadata,) = [archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA")]
    return [line.split()[1] for line in metadata.splitlines() if line.startswith("Provides-Extra:")]


def main(base, scratch):
    source = shutil.copytree(HERE.parents[1], scratch / "source", ignore=IGNORED)
    shutil.copytree(HERE, scratch / "probes", ignore=IGNORED)
    for command in ("init", "add .", "-c user.name=ci -c user.email= -c commit.gpgsign=false commit -m source"):
        run("git", *command.split(), cwd=source)
    run(base, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, source, cwd=scratch)
    (wheel,) = scratch.glob("*.whl")

    run(base, "-m", "pip", "install", "--only-binary", ":all:", wheel, cwd=scratch)  # no compiler is needed
    probe(base, scratch, "plain", "kernel", "no_extras")
    print("wheel: works", flush=True)
    run(base, "-m", "pip", "uninstall", "--yes", NAME, cwd=scratch)

    jobs = [("git", f"{NAME}[hf] @ git+file://localhost{source}", "plain", "kernel", "hf")]
    jobs.append(("no-compiler", f"{NAME} @ git+file://localhost{source}", "plain", "no_kernel"))
    for extra in sorted(set(extras_of(wheel)) - TRIED_BY_THE_SUITE):
        jobs.append((extra, f"{wheel}[{extra}]", extra, *["plain"] * (extra == "hf")))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: in_own_environment(base, scratch, *job), jobs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]).absolute() / "bin" / "python", Path(name))
