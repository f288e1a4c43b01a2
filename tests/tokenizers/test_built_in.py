"""The built-in tokenizers give the originals' ids."""

import json
import pickle
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loaders.cli.main import main
from loaders.errors import SettingError, TokenizerError
from loaders.tokenizers import SimpleTokenizer, YttmTokenizer, bpe
from loaders.tokenizers.training import train_yttm
from tests.helpers import DATA, ROOT, clip, encoded, picture, write_files

TINY = "3 2\n9601 4\n97 5\n98 6\n4 5 7\n7 6 8\n1 0 2 3\n"


def vectors(name):
    lines = (DATA / name).read_text(encoding="utf-8").rstrip("\n").split("\n")
    assert len(lines) == 300
    return [(row["text"], row["ids"]) for row in map(json.loads, lines)]


def yttm(tmp_path, text):
    return YttmTokenizer(write_files(tmp_path, {"bpe.model": text}) / "bpe.model")


def test_clip_ids_are_the_real_ones():
    tokenizer = pickle.loads(pickle.dumps(SimpleTokenizer()))
    for text, ids in vectors("clip_tokens.jsonl") * 2:
        assert tokenizer.encode(text) == ids, text


def test_yttm_ids_are_the_real_ones():
    tokenizer = pickle.loads(pickle.dumps(YttmTokenizer(DATA / "yttm.model")))
    assert tokenizer.vocab_size == 1000
    for text, ids in vectors("yttm_tokens.jsonl") * 2:
        assert tokenizer.encode([text])[0].tolist() == ids, text


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)))
def test_the_ascii_shortcut_changes_nothing(text):
    assert clip().encode(text) == clip().encode(text + "\n")


def test_clip_decoding():
    ids = clip().encode("<|startoftext|>Berwick café<|endoftext|>")
    assert ids[:2] == [49406, 40407]
    assert clip().decode(torch.tensor([*ids, 0])) == "berwick café "
    assert clip().decode(ids, remove_start_end=False, pad_tokens={40407}) == "<|startoftext|>café <|endoftext|>"


def test_tokenize_pads_cuts_or_refuses():
    assert clip().tokenize(["a cat", ""], 3).tolist() == [[320, 2368, 0], [0, 0, 0]]
    assert clip().tokenize("a photo of a cat", 2, truncate_text=True).tolist() == [[320, 1125]]
    with pytest.raises(RuntimeError, match="'a photo of a cat' is too long for context length 2"):
        clip().tokenize("a photo of a cat", 2)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(bpe, "_CACHED_WORDS", 10)
    tokenizer = YttmTokenizer(DATA / "yttm.model")
    tokenizer.encode([" ".join(map(str, range(100))) + " " + "ab" * 20000])
    assert 0 < len(tokenizer._cache) <= 10
    assert max(map(len, tokenizer._cache)) < 100


def test_a_tiny_yttm_model(tmp_path):
    tokenizer = yttm(tmp_path, "\ufeff" + TINY.replace("\n", "\r\n"))
    ids = tokenizer.tokenize("ab  ba xyb", 9)
    assert ids.tolist() == [[8, 4, 6, 5, 4, 1, 6, 0, 0]]
    assert tokenizer.decode(ids) == tokenizer.decode(ids[0]) == ["ab ba <UNK>b"]
    with pytest.raises(ValueError, match="id 9"):
        tokenizer.decode([9])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "counts"),
        (TINY[:-4], "cut short"),
        (TINY + "5", "has 19"),
        ('{"model": "bpe"}', "line 1"),
        (TINY.replace("9601", "99"), "marker"),
        (TINY.replace("98 6", "97 6"), "repeated"),
        (TINY.replace("4 5 7", "4 8 7"), "rule 1"),
        (TINY.replace("7 6 8", "7 6 7"), "each used once"),
        (b"\x80\x81", "not UTF-8"),
    ],
)
def test_malformed_yttm_models(tmp_path, text, cause):
    with pytest.raises(TokenizerError, match=f"bpe.model.*{cause}"):
        yttm(tmp_path, text)


def test_missing_or_mistaken_files(tmp_path):
    with pytest.raises(TokenizerError, match="absent.model: No such file"):
        YttmTokenizer(tmp_path / "absent.model")
    with pytest.raises(TokenizerError, match="yttm.model is not a CLIP merges file: line 2"):
        SimpleTokenizer(DATA / "yttm.model")


@given(st.lists(st.text("abc", min_size=1, max_size=9), min_size=1, max_size=20))
def test_training_always_merges_a_most_frequent_pair(texts):
    model = train_yttm(texts, 30)
    assert model == train_yttm(texts[::-1], 30)
    words = [[model.characters[character] for character in "\u2581" + text] for text in texts]
    for left, right, merged in model.rules:
        counts = Counter(pair for word in words for pair in zip(word, word[1:]))
        assert counts[left, right] == max(counts.values())
        words = [bpe.apply_merges(word, {(left, right): (0, merged)}) for word in words]
    assert model.vocab_size == 30 or {len(word) for word in words} == {1}


def test_a_vocabulary_smaller_than_the_alphabet():
    with pytest.raises(SettingError, match="need at least 8"):
        train_yttm(["abc"], 7)


@pytest.mark.tooling
def test_the_real_youtokentome_agrees_on_our_models(tmp_path):
    youtokentome = pytest.importorskip("youtokentome", reason="youtokentome needs a compiler; .ci/run builds it")
    texts = [text for text, _ in vectors("yttm_tokens.jsonl")]
    write_files(tmp_path, {"a.jpg": encoded(picture(8, 8)), "a.txt": "\n".join(texts[:200]).replace("\0", "")})
    trained = tmp_path / "trained.model"
    assert main(["train-tokenizer", f"--input-folder={tmp_path}", f"--output={trained}", "--vocab-size=1500"]) == 0
    for path, size in ((trained, 1500), (ROOT / "tokenizers" / "captions-1024.model", 1024)):
        ours = YttmTokenizer(path)
        real = youtokentome.BPE(str(path))
        ids = real.encode(texts)
        assert ours.vocab_size == real.vocab_size() == size
        assert [row.tolist() for row in ours.encode(texts)] == ids
        assert ours.decode(ids) == real.decode(ids)
