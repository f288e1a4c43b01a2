"""Makes the builder of `GeneratedData` and `SyntheticData`, which have no files."""

from __future__ import annotations

from loaders.building.recipe import Recipe
from loaders.checks import MAX_TEXT_LEN, whole_number
from loaders.errors import SettingError
from loaders.fields.generated import Generated, RandomText
from loaders.plan.arrangement import Arrangement
from loaders.running.builder import Builder
from loaders.sources.catalog import Catalog
from loaders.sources.synthetic import RandomData
from loaders.tokenizers.encoder import USUAL_LENGTH


def random_builder(data: RandomData, recipe: Recipe) -> Builder:
    """Returns the builder of random batches. Settings that need files, or several shapes, are refused."""
    for name in ("buckets", "packs", "split", "cache", "exclude"):
        if getattr(recipe, name):
            raise SettingError(f"{data.label} data has no files and one shape, so {name} cannot apply to it")
    if recipe.size is None or recipe.pads_to_longest:
        name = "image_size=None" if recipe.size is None else 'text_len="longest"'
        raise SettingError(f"{data.label} data has one shape, so {name} cannot apply to it")
    field = Generated(data, recipe.size, recipe.pixels, _random_texts(data, recipe), recipe.details)
    arrangement = Arrangement.plain(len(data), recipe.size)
    return Builder([field], Catalog([data.table()]), arrangement, details=recipe.details)


def _random_texts(data: RandomData, recipe: Recipe) -> dict[str, RandomText]:
    """Returns the form of each tokenizer's tokens. The data's own `vocab_size` needs no tokenizer."""
    if data.vocab_size and not recipe.encoders:
        length = USUAL_LENGTH if recipe.text_len is None else recipe.text_len
        return {"": RandomText(whole_number("text_len", length, limit=MAX_TEXT_LEN), data.vocab_size)}
    texts = {}
    for name, encoder in recipe.encoders.items():
        vocab_size = data.vocab_size or encoder.vocab_size
        if not vocab_size:
            raise SettingError(f"the tokenizer has no vocab_size; pass one to {type(data).__name__}")
        texts[name] = RandomText(encoder.length, vocab_size)
    return texts
