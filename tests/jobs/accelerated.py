"""Trains under accelerate, saving at every step, and then resumes from each of those checkpoints."""

import accelerate
import torch

from tests.everything import digests, everything
from tests.jobs import EPOCHS, Job

job = Job()


def train(resume_from=None):
    accelerator = accelerate.Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1)
    assert accelerator.num_processes == job.world_size
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = everything(job.data, job.world_size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if resume_from:
        accelerator.load_state(job.out / f"step-{resume_from}")
    trained = []
    while loader.epoch < EPOCHS:
        for batch in loader:
            accelerator.backward(model(batch["image"].mean()[None]).sum())
            optimizer.step()
            optimizer.zero_grad()
            trained.append(job.gather(digests(batch)))
            if not resume_from:
                accelerator.save_state(job.out / f"step-{len(trained)}")
    accelerator.wait_for_everyone()
    return trained


runs = [train()]
runs += [train(step) for step in range(1, len(runs[0]))]
job.write("runs.json", runs)
job.finish()
