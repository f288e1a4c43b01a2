"""SDXL's parts, made tiny and built from configs. To fine-tune a real model, load these four with from_pretrained."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

from loaders.tokenizers import SimpleTokenizer, YttmTokenizer

TEXT_LEN = 24
_WIDTH = 32
_SMALL_VOCABULARY = Path(__file__).resolve().parents[2] / "tokenizers" / "captions-1024.model"


class Models:
    """The VAE and the text encoders are frozen. Their weights are random, and the same in every run."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.tokenizers: dict[str, Any] = {"first": SimpleTokenizer(), "second": YttmTokenizer(_SMALL_VOCABULARY)}
        self.text_encoders = torch.nn.ModuleDict(
            {name: _text_encoder(tokenizer.vocab_size) for name, tokenizer in self.tokenizers.items()}
        ).eval()
        self.vae: Any = AutoencoderKL(
            block_out_channels=(8, 8, 16, 16),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            norm_num_groups=4,
        ).eval()
        self.unet: Any = UNet2DConditionModel(
            block_out_channels=(_WIDTH, 2 * _WIDTH),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            attention_head_dim=2,
            norm_num_groups=8,
            cross_attention_dim=2 * _WIDTH,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=_WIDTH + 6 * 8,  # the pooled caption, and three pairs of sizes
        )
        self.scheduler: Any = DDPMScheduler()

    def encode_pictures(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The distribution, not a draw from it: a cache would keep that one draw for good."""
        distribution = self.vae.encode(batch["image"]).latent_dist
        return {"latent_mean": distribution.mean, "latent_std": distribution.std}

    def encode_captions(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        states = [encoder(batch["tokens"][name]).last_hidden_state for name, encoder in self.text_encoders.items()]
        return {"text_states": torch.cat(states, -1), "text_pooled": states[-1].mean(1)}


def _text_encoder(vocab_size: int) -> torch.nn.Module:
    sizes: dict[str, Any] = {"hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH, "num_attention_heads": 2}
    ids: dict[str, Any] = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return CLIPTextModel(CLIPTextConfig(num_hidden_layers=2, max_position_embeddings=TEXT_LEN, **sizes, **ids))
