"""The default number of workers, under launchers' variables and containers' limits."""

import os

import pytest

from loaders.parallel import cpus
from tests.helpers import write_files

LIGHTNING = {"LOCAL_RANK": "1", "NODE_RANK": "0"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """On a host of 64 cores."""

    def workers(variables=(), cores=range(64), files=()):
        write_files(tmp_path, dict(files))
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(variables))
            patch.setattr(os, "cpu_count", lambda: 64)
            patch.setattr(os, "sched_getaffinity", lambda _: set(cores), raising=False)
            patch.setattr(cpus, "_CGROUP_QUOTA", tmp_path / "cpu.max")
            patch.setattr(cpus, "_PROCESS_GROUPS", tmp_path / "own")
            patch.setattr(cpus, "_GPU_DEVICES", str(tmp_path / "gpu*"))
            return cpus.default_workers(processes=True)

    return workers


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, 64),
        *[({name: "8"}, 8) for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "MPI_LOCALNRANKS")],
        ({"LOCAL_WORLD_SIZE": "many"}, 64),
        ({**SRUN, "SLURM_NODEID": "1"}, 8),
        ({**SRUN, "SLURM_NODEID": "2"}, 16),
        ({**SRUN, "SLURM_CPUS_ON_NODE": "32"}, 4),
        ({"SLURM_NTASKS_PER_NODE": "8", "SLURM_TASKS_PER_NODE": "8"}, 64),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "LOCAL_WORLD_SIZE": "4"}, 16),
        ({**LIGHTNING, "WORLD_SIZE": "4"}, 16),
        ({**LIGHTNING, "WORLD_SIZE": "32", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, 16),
    ],
)
def test_a_hosts_ranks_share_its_cores(workers, variables, expected):
    assert workers(variables) == expected


@pytest.mark.parametrize(
    "cores, files, expected",
    [
        (range(8, 16), {}, 8),
        (range(32), {}, 8),
        (range(2), {}, 2),
        (range(16), {"cpuset.cpus.effective": "0-15\n"}, 2),
        (range(4), {"own": "0::/job/task\n", "job/cpuset.cpus.effective": "0-15,32-46,50\n"}, 4),
        (range(16), {"own": "3:cpuset:/job\n", "cpuset/job/cpuset.effective_cpus": "0-15\n"}, 2),
        (range(8), {"cpu.max": "1600000 100000\n"}, 2),
    ],
)
def test_cores_of_a_ranks_own_are_not_divided_again(workers, cores, files, expected):
    assert workers({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, cores, files) == expected


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"own": "0::/a/b/c\n", "a/b/c/cpu.max": "max 100000", "a/b/cpu.max": "900 100", "a/cpu.max": "250 100"}, 3),
        ({"own": "5:memory:/x\n4:cpu,cpuacct:/a\n", **v1_quota("cpu/a", 400000), **v1_quota("cpu", -1)}, 4),
        ({"own": "4:cpu,cpuacct:/docker/not-shown\n", **v1_quota("cpu", 500000)}, 5),
        ({"own": "nonsense", "cpu.max": "1 0"}, 64),
    ],
)
def test_the_smallest_quota_on_the_way_to_the_root_counts(workers, files, expected):
    assert workers(files=files) == expected
