"""Programs as users wrote them against release 3695c95. Every later release runs them too."""

import functools
from argparse import Namespace

import torch

import loaders
from loaders import Buckets, Cache, Captions, Crop, Decoding, Encoder, Loader, Packs, Shards, Source, Split
from loaders.devices.cpu import HostDevice
from loaders.tokenizers import SimpleTokenizer

SHAPES = [(24, 40), (40, 24), (32, 32)]
RANDOM = Crop(scale=(0.3, 1), ratio=(0.75, 4 / 3), flip=0.5)
encoded_rows = []


# The next three are the examples in that release's docs.
def by_folder(folder):
    for path in folder.glob("*/*.jpg"):
        yield {"image": path, "caption": f"a photo of a {path.parent.name}"}


class Bytes:
    vocab_size, pad_token_id = 257, 256

    def encode(self, text):
        return list(text.encode())


class MetaDevice(HostDevice):
    name = "meta"

    def _stream(self, feed, start):
        for batch in feed.fill(feed.slots(start)):
            yield batch.map_tensors(lambda tensor: tensor.to(self.name))


def latents(batch):
    encoded_rows.append(len(batch["image"]))
    return batch["image"][:, :, ::4, ::4]


def embeddings(batch):
    encoded_rows.append(len(batch["tokens"]))
    return {"states": batch["tokens"][..., None] * torch.arange(2)}


def jittered(image):
    return image.rotate(90 * int(torch.randint(4, ())))


def maker(source, batch_size=3, **settings):
    """A function that makes this loader. Its keywords replace these settings."""
    settings = {"batch_size": batch_size, "image_size": 32, "workers": 2, **settings}
    return functools.partial(Loader, source, **settings)


def dalle(root, train=True, **changes):
    configs = {"input_folder": str(root / "photos"), "batch_size": 3, "text_seq_len": 9, "truncate_captions": True}
    return loaders.get_data({**configs, "device": "cpu", "dataloader_workers": 2, **changes}, None, 32, train)


def dalle_maker(root, **settings):
    return functools.partial(dalle, root, **settings)


def pairs(root, mask="mask"):
    return Source(root / "pairs.jsonl", images=["target", "source"], masks=[mask])


def encoders(root):
    return Cache(root / "cache", latents=Encoder(latents, "vae"), embeddings=Encoder(embeddings, "text"))


LOADERS = {
    "plain": lambda root: maker(root / "photos", tokenizer="simple"),
    "in order": lambda root: maker(root / "photos", shuffle=False, drop_last=True, workers=0, dtype="uint8"),
    "random crops": lambda root: maker(root / "photos", crop=RANDOM, seed=7, dtype="float16", value_range=(-1, 1)),
    "jitter": lambda root: maker(root / "photos", buckets=SHAPES, crop=Crop(jitter=5, flip=0.5), dtype="bfloat16"),
    "stretch": lambda root: maker(
        root / "photos", image_size=(20, 48), crop=Crop(stretch=True, interpolation="bicubic")
    ),
    "resolutions": lambda root: maker(root / "photos", buckets=Buckets(resolutions=[32, 96], step=8, enlarge=False)),
    "packs": lambda root: maker(root / "photos", 1, buckets=SHAPES, packs=Packs(pixels=4000)),
    "formats": lambda root: maker(root / "formats", decoding=Decoding(background=(0, 90, 200))),
    "no profiles": lambda root: maker(root / "formats", buckets=True, decoding=Decoding(srgb=False)),
    "transform": lambda root: maker(root / "photos", transform=jittered),
    "caption rules": lambda root: maker(
        root / "photos", captions=Captions(dropout=0.3, shuffle_tags=True, keep_tags=1, trigger="sks")
    ),
    "tokenizers": lambda root: maker(
        root / "photos", tokenizer={"a": "simple", "b": root / "yttm.model"}, text_len={"a": 4, "b": 30}
    ),
    "weights": lambda root: maker([Source(root / "photos", weight=1), Source(root / "formats", weight=2)]),
    "repeats": lambda root: maker([Source(root / "formats", repeats=2.5), root / "kohya"], buckets=SHAPES),
    "split": lambda root: maker(root / "photos", 2, split=Split("validation", 0.5)),
    "rank": lambda root: maker(root / "photos", 2, buckets=SHAPES, rank=2, world_size=3),
    "processes": lambda root: maker(root / "photos", crop=RANDOM, processes=True),
    "pairs": lambda root: maker(pairs(root), 2, crop=RANDOM),
    "table": lambda root: maker(root / "set.csv", 2),
    "latent files": lambda root: maker(Source(root / "latents", latents=["v1_768px", "xl_768px"]), 2),
    "tars": lambda root: maker(root / "tars", buckets=SHAPES, rank=1, world_size=2),
    "filtered tars": lambda root: maker(Source(root / "tars", shards=Shards(where={"score": (8, None)}))),
    "parquet": lambda root: maker(root / "parquet", crop=RANDOM),
    "generated": lambda root: maker(loaders.GeneratedData(12), tokenizer="simple"),
    "own layout": lambda root: maker(Source(root / "kohya", layout=by_folder), 2),
    "own tokenizer": lambda root: maker(root / "photos", tokenizer=Bytes(), text_len=64),
    "own device": lambda root: maker(root / "photos", device=MetaDevice()),
    "get_data": lambda root: dalle_maker(root, byteio=True, random_seed=3),
    "get_data, held out": lambda root: dalle_maker(
        root, train=False, validation_share=0.7, bpe_path=str(root / "yttm.model")
    ),
}
CACHED = {
    "pixels": lambda root: maker(root / "formats", buckets=SHAPES, crop=Crop(flip=0.5), cache=root / "cache"),
    "copies": lambda root: maker(root / "formats", crop=RANDOM, cache=root / "cache"),
    # A release's entry for a mask with transparency may be wrong, and is made again.
    "cached pairs": lambda root: maker(pairs(root, "opaque"), 2, cache=root / "cache"),
    "cached tars": lambda root: maker(root / "tars", cache=root / "cache"),
    "cached get_data": lambda root: dalle_maker(root, input_folder=str(root / "formats"), cache=str(root / "cache")),
    "latents and embeddings": lambda root: maker(
        root / "formats", tokenizer="simple", crop=Crop(flip=0.5), captions=Captions(dropout=0.3), cache=encoders(root)
    ),
}


def photodoodle(root):
    columns = dict.fromkeys(["source_column", "target_column", "caption_column"])
    args = Namespace(train_data_dir=str(root / "pairs.jsonl"), height=16, width=24, **columns)
    return loaders.make_train_dataset(args, [SimpleTokenizer(), SimpleTokenizer()])


DATASETS = {
    "TextImageDataset": lambda root: loaders.TextImageDataset(root / "photos", 16, 32, shuffle=True),
    "EveryDreamBatch": lambda root: loaders.EveryDreamBatch(
        root / "kohya", 1.5, batch_size=2, resolution=256, flip_p=0.5
    ),
    "T2IDatasetMS": lambda root: loaders.T2IDatasetMS(root, root / "packs.json", root / "tim.jsonl"),
    "make_train_dataset": photodoodle,
    "LatentDataset": lambda root: loaders.LatentDataset(["v1", "xl"], root=root / "latents"),
}
