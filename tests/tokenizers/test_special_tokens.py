"""Start and end ids: `tokenizer="clip"`, and tokenizers whose own call adds them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from loaders import Loader
from loaders.errors import SampleError, SettingError, StateError
from tests.helpers import DATA, encoded, picture

JPEG = encoded(picture(8, 8))


def tokens_of(captions, tokenizer, **settings):
    records = [{"image": JPEG, "caption": caption} for caption in captions]
    loader = Loader(records, len(records), image_size=8, tokenizer=tokenizer, shuffle=False, workers=0, **settings)
    batch = next(iter(loader))
    return batch["tokens"].tolist(), batch["attention_mask"].sum(1).tolist()


def test_clip_keeps_its_end_id_when_a_caption_is_cut(routines):
    (short, long), lengths = tokens_of(["A photo", "a " * 100], "clip")
    assert short == [49406, 320, 1125, 49407] + [0] * 73
    assert long == [49406, *[320] * 75, 49407]
    assert lengths == [4, 77]


def test_a_length_must_leave_room_for_text():
    with pytest.raises(SettingError, match="with 2 special tokens"):
        tokens_of(["a"], "clip", text_len=2)


def test_state_tells_clip_from_simple(folder):
    with pytest.raises(StateError, match="tokenizer was"):
        Loader(folder, 2, tokenizer="clip").load_state_dict(Loader(folder, 2, tokenizer="simple").state_dict())


@pytest.mark.tooling
@pytest.mark.parametrize("is_named", [True, False])
def test_the_ids_are_open_clips(is_named):
    theirs = pytest.importorskip("open_clip").SimpleTokenizer()
    texts = [json.loads(line)["text"] for line in (DATA / "clip_tokens.jsonl").read_text("utf-8").splitlines()]
    texts += ["a <end_of_text> b", "<|endoftext|> <START_OF_TEXT>", "word " * 90]
    records = [{"image": JPEG, "caption": text} for text in texts if text.strip()]
    (batch,) = Loader(records, len(records), image_size=8, tokenizer="clip" if is_named else theirs)
    assert len(records) > 50
    assert batch["tokens"].equal(theirs(batch["caption"]))


class Letters:
    def __init__(self, call=None, **attributes):
        self.call = call
        vars(self).update(attributes)

    def encode(self, text):
        return list(text.encode())

    def __call__(self, texts):
        return self.call(self.encode(texts[0]))


A, B = b"ab"


@pytest.mark.parametrize(
    "tokenizer, short, long",
    [
        (Letters(lambda ids: torch.tensor([[1, *ids, 2, 0, 0, 0]])), [1, A, 2, 0], [1, A, B, 2]),
        (Letters(lambda ids: [[*ids, 2]]), [A, 2, 0, 0], [A, B, A, 2]),
        (Letters(lambda ids: np.array([1, *ids, 2, 9, 9])), [1, A, 2, 9], [1, A, B, 2]),
        (Letters(lambda ids: [1, *ids, 2, 2, 2], eos_token_id=2), [1, A, 2, 2], [1, A, B, 2]),
        (Letters(lambda ids: [7, 7, 1, *ids], padding_side="left"), [7, 7, 1, A], [1, A, B, A]),
        (Letters(lambda ids: [1, *ids[:20], 2, 2, 2][:22]), [1, A, 2, 2], [1, A, B, 2]),
        (Letters(lambda ids: [*ids, 9, 9, 9][:22]), [A, 0, 0, 0], [A, B, A, B]),
        (Letters(lambda ids: ids), [A, 0, 0, 0], [A, B, A, B]),
        (Letters(lambda ids: ["a", "photo"]), [A, 0, 0, 0], [A, B, A, B]),
        (Letters(), [A, 0, 0, 0], [A, B, A, B]),
    ],
)
def test_a_tokenizer_gets_the_ids_that_its_call_adds(tokenizer, short, long):
    assert tokens_of(["a", "ababab"], tokenizer, text_len=4)[0] == [short, long]


@pytest.mark.parametrize(
    "form",
    [torch.tensor, lambda ids: torch.tensor([ids]), lambda ids: np.array([ids]), lambda ids: SimpleNamespace(ids=ids)],
)
def test_ids_come_in_any_usual_form(form):
    tokenizer = SimpleNamespace(encode=lambda text: form(list(text.encode())))
    assert tokens_of(["a", "ab"], tokenizer, text_len=3) == ([[A, 0, 0], [A, B, 0]], [1, 2])


def test_what_is_no_ids_names_its_sample():
    with pytest.raises(SampleError, match="sample .*'0'.*TypeError"):
        tokens_of(["a"], SimpleNamespace(encode=lambda text: [0.5]))
