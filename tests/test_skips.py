"""CI passes --strict-skips, so that a missing tool cannot leave it green."""

import pytest

from tests.helpers import ROOT, run_python, write_files

SKIPS = {
    "in a test": "def test_it():\n    pytest.importorskip('absent_tool')",
    "by a mark": "@pytest.mark.skip\ndef test_it():\n    pass",
    "of a module": "pytest.importorskip('absent_tool')",
    "for a GPU": "@pytest.mark.cuda\ndef test_it():\n    pass",
}


def test_only_tests_that_need_a_gpu_may_skip(tmp_path):
    write_files(
        tmp_path, {f"test_{name.replace(' ', '_')}.py": f"import pytest\n{code}" for name, code in SKIPS.items()}
    )
    options = ["-p", "tests.conftest", "--strict-skips", "--continue-on-collection-errors", "-rEf"]
    done = run_python("-m", "pytest", *options, cwd=tmp_path, path=[ROOT])
    listed = [line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert len(listed) == 3
    assert "GPU" not in "".join(listed)
