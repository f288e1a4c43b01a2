"""Stand-ins for a VAE and a text encoder. A row's result does not depend on the rest of its batch."""

import torch

from loaders import Cache, Captions, Crop, Encoder, Loader

SETTINGS = {"image_size": 32, "tokenizer": "simple", "text_len": 8, "workers": 2, "value_range": (-1, 1)}
SETTINGS.update(crop=Crop(flip=0.5), captions=Captions(dropout=0.3), buckets=[(24, 40), (40, 24)])


class Model(torch.nn.Module):
    """Both encoders, with one weight that scales their results."""

    def __init__(self, gain=2.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))
        # The size of each batch that it was given.
        self.pictures = []
        self.captions = []

    def latents(self, batch):
        self.pictures.append(len(batch["image"]))
        return batch["image"][:, :, ::8, ::8] * self.gain

    def embeddings(self, batch):
        self.captions.append(len(batch["caption"]))
        states = (batch["tokens"] * batch["attention_mask"])[..., None] * torch.arange(3) * self.gain
        return {"states": states.bfloat16(), "length": torch.tensor([len(text) for text in batch["caption"]])}


def cache_of(folder, model, budget=None):
    return Cache(folder, budget, Encoder(model.latents, model), Encoder(model.embeddings, [model, "text"]))


def make(source, cache=None, batch_size=3, **changes):
    return Loader(source, batch_size, cache=cache, **{**SETTINGS, **changes})


def encoded_directly(loader, model):
    """Yields the batches of a loader with no cache, as one with `cache_of(model)` should give them."""
    for batch in loader:
        with torch.no_grad():
            batch.update(model.embeddings(batch), latent=model.latents(batch))
        del batch["image"]
        yield batch
