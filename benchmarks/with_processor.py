"""Chat rows of a `datasets.Dataset`, and one collator around LLaVA's processor, in a `DataLoader` and in ours."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import datasets
import transformers

import tokenizers
from benchmarks.harness import BATCH_SIZE, WORKERS
from benchmarks.stock import in_torch_loader
from loaders import Loader, Source

_SIDE = 336
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)

datasets.disable_progress_bars()


def save_chats(photos: Path, folder: Path) -> None:
    """Saves a chat for each photo, with its first caption as the answer, and a tokenizer that is trained on those."""
    paths = sorted(photos.glob("*.jpg"))
    captions = [path.with_suffix(".txt").read_text().splitlines()[0] for path in paths]
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    messages = [[question, {"role": "assistant", "content": [{"type": "text", "text": text}]}] for text in captions]
    images = [[{"bytes": path.read_bytes(), "path": path.name}] for path in paths]
    rows = datasets.Dataset.from_dict({"images": images, "messages": messages})
    rows.cast_column("images", datasets.List(datasets.Image())).save_to_disk(folder / "rows")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(captions, 2000, special_tokens=["<pad>", "<image>"], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))


class Collator:
    def __init__(self, folder: Path) -> None:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), pad_token="<pad>"
        )
        pictures = transformers.CLIPImageProcessor(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
        self.processor = transformers.LlavaProcessor(pictures, tokenizer, patch_size=14, chat_template=_TEMPLATE)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        texts = self.processor.apply_chat_template([row["messages"] for row in rows])
        batch = self.processor(text=texts, images=[row["images"] for row in rows], padding=True, return_tensors="pt")
        return {"image": batch["pixel_values"], "tokens": batch["input_ids"]}


def torch_loader(folder: Path) -> Any:
    return in_torch_loader(datasets.load_from_disk(folder / "rows"), BATCH_SIZE, WORKERS, collate_fn=Collator(folder))


def our_loader(folder: Path, processes: bool) -> Loader:
    source = Source(datasets.load_from_disk(folder / "rows"), images=["images"], columns=["messages"])
    settings = {"collate_fn": Collator(folder), "workers": WORKERS, "processes": processes}
    return Loader(source, BATCH_SIZE, image_size=None, **settings)
