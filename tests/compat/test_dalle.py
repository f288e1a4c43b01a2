"""The drop-ins for DALL-E: `TextImageDataset` and `get_data`."""

import argparse
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from loaders import Loader, LoaderError, Source, Split, TextImageDataset, get_data
from loaders.errors import DatasetError, SettingError
from loaders.tokenizers import SimpleTokenizer, YttmTokenizer
from tests.helpers import (
    DATA,
    ROOT,
    assert_resumes_at_every_step,
    dalle_configs,
    encoded,
    epochs,
    picture,
    rows,
    run_python,
    sample_numbers,
    samples_of,
    write_files,
    write_pairs,
)


def test_items_and_attributes(folder):
    dataset = TextImageDataset(folder)
    assert (dataset.text_len, dataset.resize_ratio, dataset.bpe_path, dataset.shuffle) == (256, 0.75, None, False)
    assert dataset.keys == [f"{n:03d}" for n in range(22)]
    assert len(dataset) == 22
    assert (dataset.image_files["005"], dataset.text_files["005"]) == (folder / "005.jpg", folder / "005.txt")
    tokens, image = dataset[5]
    assert (tokens.shape, tokens.dtype, image.shape, image.dtype) == ((256,), torch.int64, (3, 128, 128), torch.float32)
    items = [dataset[5], dataset[torch.tensor(6)], dataset[-1], dataset.sequential_sample(21), dataset.skip_sample(3)]
    assert sample_numbers(tokens for tokens, _ in items) == [5, 6, 21, 0, 4]
    assert len(list(dataset)) == 22


def test_each_access_draws_anew_under_torchs_seed(folder):
    def draws():
        torch.manual_seed(0)
        dataset = pickle.loads(pickle.dumps(TextImageDataset(folder, 8, 16)))
        return rows(list(zip(*[dataset[1] for _ in range(20)])))

    tokens, images = zip(*draws())
    assert len(set(tokens)) == 3
    assert len(set(images)) > 10
    assert draws() == draws()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_pixels_are_torchvisions(folder, dtype):
    dataset = TextImageDataset(folder, 8, 16, resize_ratio=1.0, image_dtype=dtype)
    source = Image.open(folder / "002.jpg")
    expected = transforms.ToTensor()(transforms.RandomResizedCrop(16, (1.0, 1.0), (1.0, 1.0))(source))
    image = dataset[2][1]
    assert image.dtype == dtype
    assert (image.float() / (255 if dtype == torch.uint8 else 1) - expected).abs().max() < 2.2 / 255
    assert (dataset.image_transform(source) - expected).abs().max() < 2.2 / 255


def test_assigned_attributes_take_effect(folder):
    dataset = TextImageDataset(folder, 8, 16)
    dataset.text_len = 5
    dataset.image_transform = lambda image: torch.full((3, 16, 16), -2.0)
    tokens, image = dataset[0]
    assert len(tokens) == 5
    assert (image == -2).all()
    with pytest.raises(SettingError, match="text_len cannot change"):
        get_data(dalle_configs(folder), None, 8).dataset.text_len = 5


def test_equal_stems_are_separate_samples(tmp_path):
    write_pairs(tmp_path / "cat", 2)
    write_pairs(tmp_path / "dog", 1)
    assert TextImageDataset(tmp_path).keys == ["cat/000.jpg", "001", "dog/000.jpg"]


def test_damaged_samples_give_way_to_the_next_or_a_random_one(tmp_path):
    write_pairs(tmp_path, 6, damaged={4, 5})
    assert sample_numbers([TextImageDataset(tmp_path, 8, 8)[4][0]]) == [0]
    dataset = TextImageDataset(tmp_path, 8, 8, shuffle=True)
    torch.manual_seed(0)
    assert set(sample_numbers(dataset[4][0] for _ in range(60))) == {0, 1, 2, 3}


def test_a_long_caption_is_refused_before_training(folder):
    with pytest.raises(RuntimeError, match="010.txt: .* too long"):
        get_data(dalle_configs(folder, text_seq_len=3, truncate_captions=False), None, 16)


def test_bpe_path_selects_youtokentome(folder):
    tokens, _ = TextImageDataset(folder, 16, 8, bpe_path=str(DATA / "yttm.model"))[7]
    assert YttmTokenizer(DATA / "yttm.model").decode(tokens)[0] in ("a photo 7", "a picture 7", "an image 7")


def test_a_training_script_that_peeks_and_never_sets_the_epoch(folder):
    loader = get_data(argparse.Namespace(**dalle_configs(folder, batch_size=4, gradient_accumulation=8)), None, 16)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert len(loader) == 5
    assert isinstance(loader.dataset, TextImageDataset)
    assert loader.batch_size == 4
    peeked = rows(next(iter(loader)))
    delivered = epochs(loader, 3)
    core = Loader(folder, 4, image_size=16, dtype="uint8", tokenizer="simple", text_len=8, drop_last=True)
    assert delivered == [rows([batch["tokens"], batch["image"]]) for _ in range(3) for batch in core]
    assert peeked == delivered[0] != delivered[5]


def test_validation_is_not_shuffled(folder):
    loader = get_data(dalle_configs(folder), None, 8, train=False)
    assert [number for text, _ in loader for number in sample_numbers(text)] == list(range(22))


@pytest.mark.parametrize("byteio, fp16, dtype", [(1, 1, torch.uint8), (0, 1, torch.float16), (0, 0, torch.float32)])
def test_dtypes_and_the_default_device(folder, byteio, fp16, dtype):
    _, images = next(iter(get_data(dalle_configs(folder, byteio=byteio, fp16=fp16, device=None), None, 8)))
    assert (images.dtype, images.is_cuda) == (dtype, torch.cuda.is_available())


@pytest.mark.parametrize("local_rank, name", [(None, "cuda"), ("1", "cuda:1"), ("5", "cuda:1")])
def test_the_default_gpu_is_the_local_ranks(folder, monkeypatch, local_rank, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert get_data(dalle_configs(folder, device=None), None, 8)._device.name == name


def test_resume(folder):
    loaders = [get_data(dalle_configs(folder, batch_size=7), None, 8) for _ in range(2)]
    assert_resumes_at_every_step(loaders[0], lambda: loaders[1])


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"input_folder": None}, "no input folder"),
        ({"text_seq_len": None}, "text_seq_len"),
        ({"generated_data": True, "synthetic_data": True}, "choose one"),
        ({"batch_size": 23}, "has 22"),
    ],
)
def test_bad_configs(folder, changes, words):
    with pytest.raises(SettingError, match=words):
        get_data(dalle_configs(folder, **changes), None, 8)


def test_a_loader_rebuilt_from_its_parts_moves_through_the_epochs(folder):
    original = get_data(dalle_configs(folder), None, 8)
    rebuilt = torch.utils.data.DataLoader(original.dataset, batch_sampler=original.batch_sampler)
    assert epochs(rebuilt, 3) == epochs(get_data(dalle_configs(folder), None, 8), 3)


@pytest.mark.tooling
def test_accelerate_does_not_shard_twice(folder, tmp_path):
    pytest.importorskip("accelerate")
    script = tmp_path / "train.py"
    script.write_text(f"""
import json, os, accelerate, pytest, torch
from loaders import LoaderError, get_data
if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    accelerator = accelerate.Accelerator(cpu=True)
    plain, original = (get_data({dalle_configs(folder)!r}, None, 8) for _ in range(2))
    prepared = accelerator.prepare(original)
    next(iter(prepared))
    runs = [[[x.tolist() for x in batch] for _ in range(2) for batch in loader] for loader in (plain, prepared)]
    assert runs[0] == runs[1] and len(plain) == len(prepared) == 5
    with pytest.raises(LoaderError, match="rebuilt copy"):
        original.state_dict()
    with open(f"{tmp_path}/{{rank}}.json", "w") as out:
        json.dump([row for text, _ in runs[1][:5] for row in text], out)
    torch.distributed.destroy_process_group()
""")
    shared = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda rank: run_python(script, path=[ROOT], RANK=rank, LOCAL_RANK=rank, **shared), "01"):
            assert done.returncode == 0, done.stderr
    seen = [sample_numbers(json.loads((tmp_path / f"{rank}.json").read_text())) for rank in range(2)]
    assert len(set(seen[0] + seen[1])) == 20


def test_a_validation_share_is_held_out_as_loader_holds_it_out(tmp_path):
    write_pairs(tmp_path, 30, damaged={4, 5})
    configs = dalle_configs(tmp_path, batch_size=1, validation_share=0.3)
    train, held_out = (get_data(configs, None, 8, train=flag) for flag in (True, False))
    seen = [{number for text, _ in loader for number in sample_numbers(text)} for loader in (train, held_out)]
    expected = {int(key[:3]) for key, _ in samples_of(tmp_path, split=Split("validation", 0.3))}
    assert seen == [set(range(30)) - expected - {4, 5}, expected]
    assert len(train) + len(held_out) == 30
    with pytest.raises(LoaderError, match="split was"):
        held_out.load_state_dict(train.state_dict())
    with pytest.raises(LoaderError, match="none of the 30 samples"):
        get_data({**configs, "validation_share": 1}, None, 8)


def test_words_in_the_configs_mean_what_they_say(folder):
    words = dalle_configs(folder, byteio="false", fp16="no", synthetic_data="False", worker_processes="0")
    assert epochs(get_data(words, None, 8, train="false")) == epochs(
        get_data(dalle_configs(folder, byteio=False), None, 8, False)
    )


def test_a_given_error_budget_decides_alone(tmp_path):
    write_pairs(tmp_path, 20, damaged={3, 8, 15})
    for budget in (None, 0.15):
        assert len(epochs(get_data(dalle_configs(tmp_path, error_budget=budget), None, 8))) == 10
    for budget, count in ((0, 1), (0.1, 3)):
        with pytest.raises(DatasetError, match=f"{count} samples are bad"):
            epochs(get_data(dalle_configs(tmp_path, error_budget=budget), None, 8))


def test_fractional_repeats_are_taken_as_loader_takes_them(tmp_path, caplog):
    def loader():
        return get_data(dalle_configs(tmp_path, layout="everydream", batch_size=1), None, 8)

    write_files(write_pairs(tmp_path, 20), {"multiply.txt": "0.25"})
    exact = loader()
    ours = Loader(Source(tmp_path, layout="everydream"), 1, image_size=8, dtype="uint8")
    assert len(exact) == len(exact.dataset) == 5
    assert not caplog.text
    assert [images for ((_, images),) in epochs(exact, 4)] == [row["image"] for (row,) in epochs(ours, 4)]
    assert len({exact.dataset[0][1].sum().item() for _ in range(40)}) > 5
    rebuilt = torch.utils.data.DataLoader(exact.dataset, 1, sampler=loader().sampler)
    assert epochs(rebuilt) == epochs(loader())


class Letters:
    """Like DALLE-pytorch's tokenizers, these share only `tokenize`. "!" is 0, as it is for CLIP."""

    vocab_size = 256

    def ids(self, text):
        return [0 if letter == "!" else ord(letter) for letter in text.replace("&", "a" * 20)]

    def tokenize(self, texts, context_length=256, truncate_text=False):
        ids = self.ids(texts)
        if len(ids) > context_length and not truncate_text:
            raise RuntimeError("too long")
        return torch.tensor([(ids + [0] * context_length)[:context_length]])


class EncodesToAList(Letters):
    encode = Letters.ids


class EncodesToATensor(Letters):
    def encode(self, text):
        return torch.tensor(self.ids(text))


class EncodesLists(Letters):
    def encode(self, texts):
        return [torch.tensor(self.ids(text)) for text in texts]


def captioned(folder, captions):
    for n, caption in enumerate(captions):
        write_files(folder, {f"{n}.jpg": encoded(picture(8, 8)), f"{n}.txt": caption})
    return folder


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        Letters,
        EncodesToAList,
        EncodesToATensor,
        EncodesLists,
        SimpleTokenizer,
        lambda: YttmTokenizer(DATA / "yttm.model"),
    ],
)
def test_items_hold_what_the_tokenizers_own_tokenize_gives(tmp_path, make_tokenizer):
    captions = ["a fox", "a!b!", "&", "x" * 24, "a very long caption " * 9]
    tokenizer = make_tokenizer()
    dataset = TextImageDataset(captioned(tmp_path, captions), 24, 8, truncate_captions=True, tokenizer=tokenizer)
    expected = [tokenizer.tokenize(caption, 24, truncate_text=True)[0].tolist() for caption in captions]
    assert [tokens.tolist() for tokens, _ in dataset] == expected
    assert dataset.tokenizer is tokenizer
    with pytest.raises(RuntimeError, match="[34].txt: .* too long"):
        TextImageDataset(tmp_path, 24, tokenizer=tokenizer)


def test_a_tokenizer_travels_to_workers_and_can_be_replaced(tmp_path):
    dataset = TextImageDataset(captioned(tmp_path, ["abc"]), 3, 8, tokenizer=EncodesLists())
    assert dataset[0][0].tolist() == pickle.loads(pickle.dumps(dataset))[0][0].tolist() == [97, 98, 99]
    dataset.tokenizer = None
    assert torch.equal(dataset[0][0], TextImageDataset(tmp_path, 3)[0][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize(
    "mode, kind", [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("RGB", "JPEG")]
)
def test_transparent_pixels_are_pillows(tmp_path, routines, mode, kind, dtype):
    image = picture(60, 40)
    image.putalpha(Image.fromarray(np.tile(np.linspace(-150, 400, 60).clip(0, 255).astype(np.uint8), (40, 1))))
    path = tmp_path / f"a.{kind.lower()}"
    write_files(tmp_path, {path.name: encoded(image.convert(mode), kind), "a.txt": "a"})
    crop = transforms.RandomResizedCrop(24, (1.0, 1.0), (1.0, 1.0))
    expected = transforms.ToTensor()(crop(Image.open(path).convert("RGBA")))
    _, found = TextImageDataset(tmp_path, 8, 24, resize_ratio=1.0, image_dtype=dtype, transparent=True)[0]
    assert (found.shape, found.dtype) == ((4, 24, 24), dtype)
    error = (found / (255 if dtype == torch.uint8 else 1) - expected).abs()
    # Both keep colours in eight bits while they are blended, so a faint pixel's colour is less exact.
    assert error[3].max() < 1.2 / 255
    assert (error[:3] * expected[3]).max() < 3.2 / 255
    assert found[:3, found[3] == 0].sum() == 0
    assert (found[3] == 0).any() == (mode != "RGB")


def test_transparency_gets_its_pictures_random_crop_and_its_substitute(tmp_path):
    levels = picture(64, 48).convert("L").point(lambda level: 128 + level // 2)
    image = encoded(Image.merge("RGBA", [levels] * 4), "PNG")
    write_files(tmp_path, {"a.png": image[:-300], "b.png": image, "a.txt": "a", "b.txt": "b"})
    dataset = TextImageDataset(tmp_path, 8, 32, resize_ratio=0.2, transparent=True)
    torch.manual_seed(0)
    images = torch.stack([dataset[0][1] for _ in range(8)])
    assert (images[:, 0] - images[:, 3]).abs().max() < 8 / 255
    assert len(images.unique(dim=0)) == 8


def test_what_cannot_go_with_lucidrains_arguments_is_refused(folder):
    def transformed():
        dataset = TextImageDataset(folder, transparent=True)
        dataset.image_transform = transforms.ToTensor()
        return dataset[0]

    refused = {
        "give one": lambda: TextImageDataset(folder, bpe_path=DATA / "yttm.model", tokenizer=Letters()),
        "by name": lambda: TextImageDataset(folder, 256, 128, False, 0.75, True),
        "three channels": lambda: TextImageDataset(None, not_real_data=True, transparent=True),
        "gets RGB pictures": transformed,
    }
    for words, build in refused.items():
        with pytest.raises(SettingError, match=words):
            build()
