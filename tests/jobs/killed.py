"""Checkpoints every other step. In its first attempt, one rank is killed a step after a checkpoint."""

import json
import os
import signal

from tests.everything import digests, everything
from tests.jobs import EPOCHS, Job

job = Job()
loader = everything(job.data, job.world_size)
trained = []
if (job.out / "checkpoint.json").exists():
    checkpoint = json.loads((job.out / "checkpoint.json").read_text())
    loader.load_state_dict(checkpoint["loader"])
    trained = checkpoint["trained"]
job.write(f"start-{job.attempt}.json", len(trained))
while loader.epoch < EPOCHS:
    for batch in loader:
        if job.attempt.endswith("0") and job.rank == 1 and len(trained) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        trained.append(job.gather(digests(batch)))
        if len(trained) % 2 == 0:
            job.write("checkpoint.json", {"loader": loader.state_dict(), "trained": trained})
job.write("trained.json", trained)
job.finish()
