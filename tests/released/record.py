"""Runs a release's programs, in a process that imports that release.

python -m tests.released.record COMMIT FOLDER  reads the datasets in FOLDER, and writes FOLDER/results.pickle.
"""

import os
import pickle
import sys
from pathlib import Path

import loaders
from tests.released.releases import RELEASES
from tests.released.runs import OTHER_BATCH_SIZE, SET_RECORDS, rest_of_epoch, run_changed, run_dataset, run_loader


def record_change(change):
    loader = change.before()
    state = run_loader(loader)["state"]
    loader.save_set_records(SET_RECORDS)
    change.edit()
    return {"state before": state, **run_changed(change, state)}


def record(release, root):
    results = {"code": loaders.__file__, "runs": {}, "resized": {}, "items": {}, "changes": {}}
    for name, program in release.programs("LOADERS", "UNRESIZABLE", "CACHED").items():
        make = program(root)
        results["runs"][name] = run_loader(make())
    for name, program in release.programs("LOADERS").items():
        make = program(root)
        state = results["runs"][name]["state"]
        results["resized"][name] = rest_of_epoch(make(batch_size=OTHER_BATCH_SIZE), state, release.on_change)
    for name, program in release.programs("DATASETS").items():
        results["items"][name] = run_dataset(program(root))
    for name, program in release.programs("STATE_IS_ENOUGH", "NEEDS_SET_RECORD").items():
        results["changes"][name] = record_change(program(root))
    return results


if __name__ == "__main__":
    commit, folder = sys.argv[1:]
    os.chdir(folder)
    recorded = record(RELEASES[commit], Path(folder))
    Path("results.pickle").write_bytes(pickle.dumps(recorded))
