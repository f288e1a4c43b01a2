"""The smallest models and trainers that show what a framework does with a loader."""

import torch

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
FOR_TRAINERS = [  # settings that change how a batch gets to a GPU
    {"normalize": ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25)), "dtype": "bfloat16"},
    {"tokenizer": "clip", "text_len": "longest"},
    {"image_size": None, "normalize": (0.4, 0.3), "cache": "cache"},
    {"collate_fn": torch.utils.data.default_collate, "value_range": (-1, 1)},
]


def as_numbers(rows):
    """A `collate_fn` for captions that end in their sample's number."""
    numbers = torch.tensor([int(row["caption"].split()[-1]) for row in rows])
    return {"numbers": numbers, "labels": numbers, "noise": torch.rand(len(rows))}


class Counting(torch.nn.Module):
    """Its loss is the mean of the numbers that it is given, and it notes each training batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, numbers, labels, noise):
        if self.training:
            self.seen.append((numbers.tolist(), noise.tolist(), torch.rand(()).item()))
        return {"loss": numbers.float().mean() + 0 * self.weight, "logits": numbers}


def trainer_for(training, validation, folder, compute_metrics=None, **arguments):
    """Returns a transformers `Trainer` that is fed by these loaders."""
    from transformers import Trainer, TrainingArguments

    class Fed(Trainer):
        def get_train_dataloader(self):
            return training

        def get_eval_dataloader(self, dataset=None):
            return validation

        get_test_dataloader = get_eval_dataloader

    settings = TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **arguments)
    return Fed(Counting(), settings, eval_dataset=validation, compute_metrics=compute_metrics)
