"""The default `text_len` follows the tokenizer's own limit."""

import pytest

from loaders import Loader
from loaders.errors import SettingError
from tests.helpers import clip, hugging_face_clip, write_files, write_pairs


class Words:
    """Gives each word the id 1."""

    def __init__(self, **stated):
        vars(self).update(stated)

    def encode(self, text):
        return [1] * len(text.split())


@pytest.fixture(scope="module")
def long_caption(tmp_path_factory):
    return write_files(write_pairs(tmp_path_factory.mktemp("long"), 1), {"000.txt": "cat " * 200})


def batch_of(folder, tokenizer, **settings):
    return next(iter(Loader(folder, 1, image_size=4, workers=0, tokenizer=tokenizer, **settings)))


@pytest.mark.parametrize(
    "stated, length",
    [
        ({}, 77),
        ({"model_max_length": None}, 77),
        ({"model_max_length": 64}, 64),
        ({"model_max_length": 512}, 512),
        ({"context_length": 248}, 248),
    ],
)
def test_a_stated_limit_is_the_default(long_caption, stated, length):
    tokens = batch_of(long_caption, Words(**stated))["tokens"]
    assert tokens.shape == (1, length)
    assert tokens.sum() == min(length, 200)


def test_above_512_the_user_chooses(long_caption):
    with pytest.raises(SettingError, match="up to 513 tokens.*text_len=256"):
        batch_of(long_caption, Words(model_max_length=513))
    assert batch_of(long_caption, Words(model_max_length=513), text_len=256)["tokens"].shape == (1, 256)


def test_each_tokenizer_of_a_dict_has_its_own_default(long_caption):
    tokenizers = {"clip": clip(), "t5": Words(model_max_length=512), "llm": Words(model_max_length=8192)}
    with pytest.raises(SettingError, match="text_len={'llm': 256}"):
        batch_of(long_caption, tokenizers)
    tokens = batch_of(long_caption, tokenizers, text_len={"llm": 256})["tokens"]
    assert {name: ids.shape[1] for name, ids in tokens.items()} == {"clip": 77, "t5": 512, "llm": 256}


@pytest.mark.tooling
@pytest.mark.parametrize("limit, length", [(None, 77), (77, 77), (128, 128), (512, 512)])
def test_hugging_faces_ids_are_those_of_its_own_padding(long_caption, tmp_path, limit, length):
    transformers = pytest.importorskip("transformers")
    hugging_face_clip(transformers, **({"model_max_length": limit} if limit else {})).save_pretrained(tmp_path)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(tmp_path)
    expected = tokenizer("cat " * 200, padding="max_length", truncation=True, max_length=length)
    batch = batch_of(long_caption, tokenizer)
    assert batch["tokens"][0].tolist() == expected["input_ids"]
    assert batch["attention_mask"][0].tolist() == expected["attention_mask"]
