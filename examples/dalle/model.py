"""A transformer that reads a caption's tokens and goes on with a picture's.

DALL-E gets a picture's tokens from a pretrained VAE. Here they are the colours of a coarse grid, so there is nothing
to download. Every shape is fixed, as an IPU requires.
"""

import torch
from torch import nn
from torch.nn import functional

LEVELS = 6  # of each colour channel
CODES = LEVELS**3


class Dalle(nn.Module):
    def __init__(self, vocab_size: int, text_len: int, grid: int, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.grid, self.text_len = grid, text_len
        length = text_len + grid * grid
        self.words = nn.Embedding(vocab_size, width)
        self.codes = nn.Embedding(CODES + 1, width)  # the last one starts a picture
        self.places = nn.Parameter(torch.randn(length, width) * 0.5)
        layer = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, CODES)
        self.future: torch.Tensor
        self.register_buffer("future", torch.full((length, length), -torch.inf).triu(1), persistent=False)

    def forward(self, text: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        """The loss, in nats for each cell. poptorch needs it computed inside the model."""
        codes = self.encode(images)
        return functional.cross_entropy(self._logits(text, codes[:, :-1]).flatten(0, 1), codes.flatten())

    def encode(self, images: torch.Tensor) -> torch.Tensor:
        """Takes uint8 pictures: a quarter of the transfer, and the device converts them."""
        cells = functional.avg_pool2d(images.float() / 255, images.shape[-1] // self.grid)
        red, green, blue = (cells * (LEVELS - 1)).round().long().flatten(2).unbind(1)
        return (red * LEVELS + green) * LEVELS + blue

    @torch.no_grad()
    def draw(self, text: torch.Tensor, temperature: float = 0.7) -> torch.Tensor:
        """uint8 (B, 3, grid, grid) pictures."""
        codes = text.new_empty(len(text), 0)
        for _ in range(self.grid * self.grid):
            chances = (self._logits(text, codes)[:, -1] / temperature).softmax(-1)
            codes = torch.cat([codes, chances.multinomial(1)], 1)
        levels = torch.stack([codes // LEVELS**2, codes // LEVELS % LEVELS, codes % LEVELS], 1)
        return (levels * 255 // (LEVELS - 1)).byte().unflatten(2, (self.grid, self.grid))

    def _logits(self, text: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """For each of `codes`, and for the one that follows."""
        tokens = torch.cat([self.words(text), self.codes(functional.pad(codes, (1, 0), value=CODES))], 1)
        length = tokens.shape[1]
        states = self.layers(tokens + self.places[:length], self.future[:length, :length], is_causal=True)
        return self.head(states[:, self.text_len :])
