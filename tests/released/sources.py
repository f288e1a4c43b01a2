"""Programs from the docs of release ec51e6a, on every route through the sources but records.

Their paths are relative, as in the docs. They run in the datasets' folder.
"""

import functools

from loaders import Cache, Captions, Crop, Encoder, Picture, Shards, Source, Split
from tests.released import scenarios
from tests.released.scenarios import dalle_maker

SHAPES = [(12, 20), (20, 12), (16, 16)]
FLIP = Crop(flip=0.5)
TRAIN = Split("train", 0.3)
VALIDATION = Split("validation", 0.6)
COLUMNS = ["score", "votes", "safe", "animal"]

maker = functools.partial(scenarios.maker, image_size=16, workers=0)


def is_good(columns):
    return (columns["votes"] != 4) & (columns["score"] > 0.5)


def with_score(caption, record, rng):
    if rng.random() < 0.5:
        return caption
    return f"score {record['weight']:.0f}, {caption}"


def web_set():
    return Source(
        "scraped/*.tar",
        join="joins/by stem.csv",
        where={"aesthetic": (5, None)},
        columns={"weight": "aesthetic"},
        text={"long": 0.7, "txt": 0.3},
    )


def optional_masks():
    return Source("masked", masks=Picture("{stem}-masklabel.png", optional=True))


def starred_references():
    return Source(
        "references", images={"image": Picture(), "refs": Picture("{stem}_ref*.jpg", aligned=False, optional=True)}
    )


def listed_references():
    return Source(
        "tables/references.jsonl", images={"target": "image", "refs": Picture("refs", aligned=False, size=16)}
    )


def hints():
    return Source("edits", images={"image": "after", "hint": Picture("before", value_range=(0, 1))})


def prior_preservation():
    instance = Source("toml/subject", caption="a photo of sks dog", rows=1)
    prior = Source("classes", caption="a photo of a dog", rows=2, limit=9)
    return [instance, prior]


def variants():
    latents = Encoder(scenarios.latents, "vae")
    embeddings = Encoder(scenarios.embeddings, "text")
    return Cache("cache", latents=latents, embeddings=embeddings, variants=2)


FOLDERS = {
    "sidecar": lambda _: maker("flat", buckets=SHAPES),
    "sidecar, mirrored tree": lambda _: maker("mirrored"),
    "sidecar, unique stems": lambda _: maker("stems"),
    "sidecar, other endings": lambda _: maker("endings"),
    "sidecar, suffix": lambda _: maker("suffixed"),
    "sidecar, chosen suffix": lambda _: maker(Source("languages", text="{stem}_en.txt")),
    "sidecar, JSON captions": lambda _: maker("json"),
    "sidecar, encoding": lambda _: maker(Source("gbk", encoding="gbk")),
    "sidecar, train beside val": lambda _: maker("splits"),
    "sidecar, val by its path": lambda _: maker("splits/val"),
    "sidecar, held_out": lambda _: maker(Source("splits", held_out=True)),
    "sidecar, some uncaptioned": lambda _: maker("gaps"),
    "sidecar, missing is empty": lambda _: maker("gaps", captions=Captions(missing="empty")),
    "kohya, reg": lambda _: maker(Source("dreambooth", columns=["is_reg"]), captions=Captions(trigger="ohwx")),
    "kohya, one numbered folder": lambda _: maker(Source("dreambooth/img/4_owl", layout="kohya")),
    "kohya, flat masks": lambda _: maker(Source("masked loss", masks="masks"), crop=FLIP),
    "kohya TOML, is_reg": lambda _: maker("toml/subsets.toml"),
    "kohya TOML, metadata_file": lambda _: maker("toml/metadata.toml"),
    "kohya TOML, alpha_mask": lambda _: maker("toml/alpha.toml"),
    "kohya TOML, conditioning": lambda _: maker("toml/conditioning.toml"),
    "everydream": lambda _: maker("everydream"),
    "everydream, fractions": lambda _: maker("fractions"),
    "imagefolder, train beside test": lambda _: maker(Source("imagefolder", columns=["score"])),
    "imagefolder, test by its path": lambda _: maker("imagefolder/test"),
    "imagefolder, pairs": lambda _: maker("imagefolder pairs", crop=FLIP),
    "imagefolder, no metadata": lambda _: maker(Source("classes", layout="imagefolder")),
    "coco": lambda _: maker("coco"),
    "coco, val by its file": lambda _: maker("coco/annotations/captions_val2017.json"),
    "img2dataset": lambda _: maker("img2dataset", buckets=SHAPES),
}
MANIFESTS = {
    "CSV": lambda _: maker(Source("tables/set.csv", columns=COLUMNS)),
    "TSV, another text": lambda _: maker(Source("tables/set.tsv", text="alt")),
    "JSON Lines": lambda _: maker(Source("tables/set.jsonl", columns={"weight": "scores.aesthetic", "box": "box"})),
    "Parquet manifest": lambda _: maker(Source("tables/set.parquet", columns=[*COLUMNS, "box"]), buckets=SHAPES),
    "JSON list": lambda _: maker("tables/list.json"),
    "JSON map": lambda _: maker("tables/map.json"),
    "lines of text": lambda _: maker("tables/lines.txt"),
    "manifest in a folder": lambda _: maker("one table"),
    "manifest, root": lambda _: maker(Source("tables/bare.jsonl", root="tables/img")),
    "manifest, absent file": lambda _: maker("tables/absent.csv"),
    "manifest, split column": lambda _: maker("tables/split.csv"),
    "manifest, filter on split": lambda _: maker(Source("tables/split.csv", where={"split": ["val", "test"]}), 1),
    "manifest, rows share a picture": lambda _: maker("tables/repeated.jsonl", split=TRAIN),
}
FURTHER_FILES = {
    "parallel": lambda _: maker(
        Source("edits", images={"target": "after", "source": "before"}, masks="masks"), buckets=SHAPES, crop=FLIP
    ),
    "parallel, text folder": lambda _: maker(Source("edits", images="after", text="prompts")),
    "parallel, own range": lambda _: maker(hints(), value_range=(-1, 1)),
    "pattern, optional": lambda _: maker(optional_masks(), crop=FLIP),
    "pattern, starred list": lambda _: maker(starred_references()),
    "pattern with a folder": lambda _: maker(Source("masked loss", masks=Picture("masks/{stem}.png"))),
    "alpha as mask": lambda _: maker(Source("toml/clear", masks=Picture(channel="alpha"))),
    "columns of files": lambda _: maker(Source("tables/edits.jsonl", images=["image", "hint"], masks="mask")),
    "column of lists": lambda _: maker(listed_references()),
    "latents, preloaded": lambda _: maker(Source("edits", latents="latents", preload=True)),
    "latents, pattern": lambda _: maker(Source("encoded", latents="{stem}.npy")),
    "latents, column": lambda _: maker(Source("tables/edits.jsonl", latents="latent"), dtype="float16"),
}
SELECTIONS = {
    "columns beside pictures": lambda _: maker(Source("scored", columns=["score", "votes", "stem"])),
    "class folders": lambda _: maker(Source("classes", columns=["label"])),
    "class template": lambda _: maker(Source("classes", caption="a {label}", where={"label": ["owl", "fox"]})),
    "key": lambda _: maker(Source("tables/set.csv", key="id"), 2, split=TRAIN),
    "key beside pictures": lambda _: maker(Source("json", key="id")),
    "join by key": lambda _: maker(Source("tables/set.csv", key="id", join="joins/by id.csv", columns=["aesthetic"])),
    "join by column": lambda _: maker(Source("tables/set.csv", join="joins/by id.csv", where={"aesthetic": (2, 10)})),
    "join by name": lambda _: maker(Source("flat", join="joins/by name.jsonl", columns=["aesthetic"])),
    "where, dict": lambda _: maker(Source("tables/set.jsonl", where={"scores.aesthetic": (2, None), "safe": True})),
    "where, function": lambda _: maker(Source("tables/set.csv", where=is_good)),
    "limit": lambda _: maker(Source("flat", limit=10)),
    "where, limit and split": lambda _: maker(Source("json", where={"votes": (1, None)}, limit=10), 2, split=TRAIN),
    "template": lambda _: maker(Source("tables/set.jsonl", caption="{caption}, {animal} of {scores.aesthetic}")),
    "text, dict": lambda _: maker(Source("tables/set.csv", text={"caption": 0.5, "alt": 0.5})),
    "exclude": lambda _: maker("flat", exclude=["3.jpg", "10.jpg"]),
    "own settings in a mix": lambda _: maker([Source("flat", image_size=24, crop=FLIP), "scraped", "coco"]),
}
GET_DATA = {
    "get_data, caption files come first": lambda root: dalle_maker(root, input_folder="dreambooth/img"),
    "get_data, whole repeats": lambda root: dalle_maker(root, input_folder="kohya"),
    "get_data, repeats and train": lambda root: dalle_maker(
        root, input_folder="dreambooth", layout="kohya", validation_share=0.3
    ),
    "get_data, repeats and validation": lambda root: dalle_maker(
        root, input_folder="everydream", layout="everydream", validation_share=0.7, train=False
    ),
}
SHARDS = {
    "tars, columns": lambda _: maker(Source("scraped", columns=[*COLUMNS, "label"])),
    "tars, braces and split": lambda _: maker("scraped/{000..002}.tar", split=TRAIN),
    "tars, where and limit": lambda _: maker(Source("scraped", where={"animal": ["owl", "cat"]}, limit=10)),
    "tars, where function": lambda _: maker(Source("scraped", where=is_good), buckets=SHAPES),
    "tars, key": lambda _: maker(Source("scraped", key="id"), exclude=["id7"]),
    "tars, text ending": lambda _: maker(Source("scraped", text="long.txt")),
    "tars, text field": lambda _: maker(Source("scraped", text="alt")),
    "tars, template": lambda _: maker(Source("scraped", caption="{alt}, {animal}")),
    "tars, join and text dict": lambda _: maker(web_set(), captions=Captions(function=with_score)),
    "tars, Shards.where": lambda _: maker(Source("scraped", shards=Shards(where={"score": (2, None), "safe": True}))),
    "tars, min_side": lambda _: maker(Source("scraped", shards=Shards(min_side=30)), 2),
    "tars, max_aspect": lambda _: maker(Source("scraped", shards=Shards(max_aspect=1.2, window=4)), 2),
    "tars, new captions": lambda _: maker(Source("scraped", shards=Shards(captions="joins/captions.csv"))),
    "tars, train beside validation": lambda _: maker("tar splits"),
    "tars, pairs": lambda _: maker(
        Source("tar pairs", images={"target": "target.jpg", "source": "source.jpg"}, masks="mask.png")
    ),
    "tars, latents": lambda _: maker(Source("tar arrays/*.tar", latents={"latent": "latent.npy", "t5": "t5.npy"})),
    "tars, latents beside pictures": lambda _: maker(Source("tar arrays", images="jpg", latents={"t5": "t5.npy"})),
    "tars, img2dataset": lambda _: maker("img2dataset tars", buckets=SHAPES),
    "Parquet, columns": lambda _: maker(Source("hub", columns=COLUMNS), buckets=SHAPES),
    "Parquet, where and text dict": lambda _: maker(Source("hub", where=is_good, text={"text": 0.5, "alt": 0.5})),
    "Parquet, Shards.where": lambda _: maker(Source("hub", shards=Shards(where={"animal": ["owl", "fox"]}))),
    "Parquet, key and split": lambda _: maker(Source("hub", key="id"), 2, split=TRAIN),
    "Parquet, join": lambda _: maker(Source("hub", key="id", join="joins/by id.csv", where={"aesthetic": (2, None)})),
    "Parquet, latents": lambda _: maker(Source("hub", latents="latent")),
    "Parquet, pairs": lambda _: maker(
        Source("votes", images=["jpg_0", "jpg_1"], columns=["label_0"], where={"label_0": [0, 1]})
    ),
}
LOADERS = {**FOLDERS, **MANIFESTS, **FURTHER_FILES, **SELECTIONS, **GET_DATA, **SHARDS}
UNRESIZABLE = {
    "fixed validation": lambda _: maker("flat", 2, split=VALIDATION, fixed=True, crop=FLIP),
    "rows": lambda _: maker(prior_preservation(), buckets=SHAPES, crop=Crop(random=True)),
}
CACHED = {
    "cached manifest with keys": lambda _: maker(Source("tables/set.csv", key="id"), cache="cache"),
    "cached optional masks": lambda _: maker(optional_masks(), cache="cache"),
    "cached TOML": lambda _: maker("toml/conditioning.toml", cache="cache"),
    "cached filtered tars": lambda _: maker(web_set(), buckets=SHAPES, cache="cache"),
    "cached Parquet": lambda _: maker(Source("hub", columns=["score"]), cache="cache"),
    "variants": lambda _: maker(
        "flat",
        crop=Crop(scale=(0.5, 1)),
        tokenizer=scenarios.Bytes(),
        captions=Captions(shuffle_tags=True),
        cache=variants(),
    ),
}
