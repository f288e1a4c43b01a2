"""Short scenes under accelerate and with process groups. Each returns what its rank saw, for the test to judge."""

import math
from unittest import mock

import accelerate
import torch
import torch.distributed.checkpoint

from loaders import Cache, Encoder, Loader, LoaderError
from tests.frameworks import as_numbers, trainer_for
from tests.helpers import eventually
from tests.jobs import Job
from tests.shards import BUCKETS

job = Job()


def make(name, batch_size=2, **settings):
    return Loader(job.data / name, batch_size, image_size=16, workers=0, **settings)


def accumulation():
    """The arithmetic of docs/trainers.md, on a loader of five steps an epoch."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1)
    loader = make("tars", device=accelerator)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    steps = 2 * math.ceil(len(loader) / 2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps * accelerator.num_processes)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    synced = []
    rates = []
    keys = []
    while loader.epoch < 2:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["image"].mean()[None]).sum())
                optimizer.step()
                schedule.step()
            synced.append(accelerator.sync_gradients)
            if accelerator.sync_gradients:
                rates += schedule.get_last_lr()
            keys.append(batch["key"])
            if len(keys) == 2:
                accelerator.save_state(job.out / "checkpoint")
    accelerator.wait_for_everyone()
    accelerator.load_state(job.out / "checkpoint")
    return {"synced": synced, "rates": rates, "keys": keys, "resumed": [batch["key"] for batch in loader]}


def metrics():
    accelerator = accelerate.Accelerator(cpu=True)
    seen = {"numbers": [], "captions": [], "losses": [], "valid": []}
    for batch in make("tars", buckets=BUCKETS, device=accelerator, fixed=True):
        numbers = torch.tensor([int(caption.split()[-1]) for caption in batch["caption"]])
        gathered = accelerator.gather_for_metrics({"numbers": numbers, "loss": torch.tensor(1.0)})
        seen["numbers"] += gathered["numbers"].tolist()
        seen["losses"].append(len(gathered["loss"]))
        seen["captions"] += accelerator.gather_for_metrics(batch["caption"])
        seen["valid"].append(accelerator.gather(batch["valid"]).tolist())
    stock = accelerator.prepare(torch.utils.data.DataLoader(range(5), 2))
    return {**seen, "stock": [n for batch in stock for n in accelerator.gather_for_metrics(batch).tolist()]}


def groups():
    of_each_rank = [torch.distributed.new_group([rank]) for rank in range(2)]
    own = of_each_rank[job.rank]
    other = of_each_rank[1 - job.rank]
    seen = {
        name: [key for batch in make("tars", group=group) for key in batch["key"]]
        for name, group in (("own", own), ("world", torch.distributed.group.WORLD))
    }
    try:
        make("tars", group=other)
    except LoaderError as error:
        seen["other"] = str(error)
    return {**seen, **preparing(own)}


def preparing(group):
    """Both ranks hold one model. Rank 1 is stuck in its first piece until rank 0 has done all the others."""
    at_barriers = []
    barrier = torch.distributed.barrier
    (job.out / "encoded").touch()

    def encoded():
        return (job.out / "encoded").stat().st_size

    def encode(batch):
        if len(batch["image"]) > 1:  # not the made-up sample
            job.once_all_have_a_piece("preparing")
            assert job.rank == 0 or eventually(lambda: encoded() >= 192)
            with open(job.out / "encoded", "a") as file:
                file.write("." * len(batch["image"]))
        return batch["image"][:, :, ::8, ::8]

    def noting_barrier():
        at_barriers.append(encoded())
        barrier()

    loader = make("many", 32, group=group, cache=Cache(job.out / "cache", latents=Encoder(encode, "vae")))
    with mock.patch.object(torch.distributed, "barrier", noting_barrier):
        made = loader.prepare(release=True).made
    return {"made": made, "at_barriers": at_barriers, "rows": sum(len(batch["latent"]) for batch in loader)}


def failure():
    def encode(batch):
        if len(batch["image"]) > 1:
            job.once_all_have_a_piece("failure")
            assert job.rank == 0, "out of memory"
        return batch["image"]

    try:
        make("tars", cache=Cache(job.out / "failing", latents=Encoder(encode, "vae"))).prepare()
    except LoaderError as error:
        return str(error)


def evaluation():
    """Twenty samples in batches of three on two ranks leave filler in the last step."""
    seen = {}

    def note(prediction):
        seen["numbers"] = sorted(prediction.predictions.tolist())
        return {}

    validation = make("tars", 3, fixed=True, collate_fn=as_numbers)
    trainer_for(None, validation, job.out / "trainer", compute_metrics=note).evaluate()
    return seen


def distributed_checkpoint():
    loader = make("tars")
    batches = iter(loader)
    keys = next(batches)["key"] + next(batches)["key"]
    torch.distributed.checkpoint.save({"loader": loader}, checkpoint_id=job.out / "dcp")
    return keys


scenes = accumulation, metrics, groups, failure, evaluation, distributed_checkpoint
results = {scene.__name__: job.gather([scene()]) for scene in scenes}
job.write("scenes.json", results)
job.finish()
