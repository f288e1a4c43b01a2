"""The loader: buckets, two tokenizers, and latents and embeddings from a cache."""

from __future__ import annotations

import argparse

from accelerate import Accelerator

from examples.diffusion.models import TEXT_LEN, Models
from loaders import Cache, Captions, Crop, Encoder, Loader


def make_loader(args: argparse.Namespace, models: Models, accelerator: Accelerator) -> Loader:
    latents = Encoder(models.encode_pictures, models.vae.to(accelerator.device))
    embeddings = Encoder(models.encode_captions, models.text_encoders.to(accelerator.device))
    return Loader(
        args.input_folder,
        args.batch_size,
        image_size=args.image_size,
        buckets=True,
        crop=Crop(flip=0.5),
        value_range=(-1, 1),
        tokenizer=models.tokenizers,
        text_len=TEXT_LEN,
        captions=Captions(dropout=0.1),
        cache=Cache(args.cache, latents=latents, embeddings=embeddings),
        seed=args.seed,
        device=accelerator,  # its device, this rank's share, and a place in its checkpoints
    )
