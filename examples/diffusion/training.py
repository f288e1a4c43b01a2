"""One step of denoising training."""

from __future__ import annotations

from typing import Any

import torch

from examples.diffusion.models import Models


def denoising_loss(unet: torch.nn.Module, models: Models, batch: dict[str, Any]) -> torch.Tensor:
    mean, noise = batch["latent_mean"], torch.randn_like(batch["latent_mean"])
    latents = (mean + batch["latent_std"] * torch.randn_like(mean)) * models.vae.config.scaling_factor
    times = torch.randint(models.scheduler.config.num_train_timesteps, (len(mean),), device=mean.device)
    sizes = torch.cat([batch["original_size"], batch["crop_offset"], batch["target_size"]], 1)
    guess = unet(
        models.scheduler.add_noise(latents, noise, times),
        times,
        batch["text_states"],
        added_cond_kwargs={"text_embeds": batch["text_pooled"], "time_ids": sizes},
    ).sample
    # On several ranks, a bucket's last step is filled up with repeats.
    return ((guess - noise).square().mean((1, 2, 3)) * batch["valid"]).mean()
