"""Trains under Lightning, saving at every step and every epoch's end, and then resumes from each checkpoint."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from tests.everything import digests, everything
from tests.frameworks import QUIET
from tests.jobs import EPOCHS, Job

job = Job()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.trained = []
        self.validated = []

    def configure_model(self):
        """Tensor parallelism asks for this method."""

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(job.gather(digests(batch)))

    def training_step(self, batch):
        self.trained.append(job.gather(digests(batch)))
        return self.layer(batch["image"].mean()[None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def train(checkpoint=None):
    savers = [
        ModelCheckpoint(job.out, "step-{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False),
        ModelCheckpoint(job.out, "epoch-{step}", every_n_epochs=1, save_top_k=-1, auto_insert_metric_name=False),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp" if job.world_size > 1 else "auto",
        max_epochs=EPOCHS + 1,
        callbacks=[] if checkpoint else savers,
        enable_checkpointing=not checkpoint,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    trainer.fit(model, everything(job.data, job.world_size), ckpt_path=checkpoint)
    return model.trained


def in_halves():
    """The ranks hold one model between them."""
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=job.world_size)
    trainer = lightning.Trainer(accelerator="cpu", devices=job.world_size, strategy=strategy, max_epochs=1, **QUIET)
    model = Model()
    trainer.fit(model, everything(job.data), Wrapper(everything(job.data, fixed=True)))
    return {"trained": model.trained, "validated": model.validated}


runs = {"start-0": train()}
runs.update((path.stem, train(path)) for path in sorted(job.out.glob("*.ckpt")))
job.write("runs.json", runs)
job.write("halves.json", in_halves() if job.world_size > 1 else None)
job.finish()
