"""python probes.py SOURCE NAME...

Uses the installed package as a new user would, in an empty folder. Each extra has a function of its name.
"""

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import store
import torch
from PIL import Image, features

import loaders
from loaders import Loader, LoaderError, Shards, Source
from loaders.cli.main import main

SOURCE, COLOUR = Path(sys.argv[1]), (200, 40, 90)
# No client may look for credentials, a cloud's metadata or its maker. gcsfs's newer class would ask Google by gRPC.
os.environ.update(
    HOME=os.getcwd(),
    XDG_CACHE_HOME=os.getcwd(),
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)
Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")


def picture(kind="JPEG"):
    out = io.BytesIO()
    Image.new("RGB", (64, 64), COLOUR).save(out, kind)
    return out.getvalue()


def folder_with(name, data):
    folder = Path(f"set-{name}")
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(data)
    (folder / name).with_suffix(".txt").write_text("a photo")
    return folder


def tar():
    with tarfile.open("a.tar", "w") as archive:
        archive.add(folder_with("a.jpg", picture()), "")
    return Path("a.tar")


def assert_loads(source):
    (batch,) = Loader(source, 1, image_size=8, dtype="uint8")
    assert batch["caption"] == ["a photo"]
    assert np.allclose(batch["image"][0, :, 4, 4], COLOUR, atol=6)


def assert_loads_from(url, options):
    data = tar().read_bytes()
    address, sent = store.serve("a.tar", data)
    assert_loads(Source(url.format(address), shards=Shards(storage=options(address))))
    assert sent[-1] == len(picture())  # nothing more is fetched than is wanted


def report(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(printed.getvalue())


def plain():
    package = Path(loaders.__file__).parent
    assert Path(sys.prefix) in package.parents
    assert (package / "py.typed").exists()
    assert report("check", folder_with("a.jpg", picture()), "--html", "page.html")
    assert "<svg" in Path("page.html").read_text()
    shipped = {file.name for file in importlib.metadata.files("text-image-loaders")}
    assert {"LICENSE", "NOTICE", "__init__.pyi"} <= shipped

    command = [Path(sys.prefix, "bin", "loaders"), "--device", "ipu", "--synthetic-data"]
    assert "samples/s" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    presets = sorted(path.stem for path in (SOURCE / "configs").glob("*.yml"))
    flags = ["--device=ipu", "--generated-data", "--image-size=8", "--steps=1"]
    assert [report("--config", name, *flags)["batch_size"] for name in presets] == [16384, 15, 16384, 16384, 2]
    (batch,) = Loader(folder_with("a.jpg", picture()), 1, tokenizer="simple", text_len=3)
    assert batch["tokens"].tolist() == [[320, 1125, 0]]


def kernel():
    assert report("--steps=1")["kernel"] in ("avx2", "portable")


def no_kernel():
    figures = report("--steps=1")
    assert figures["kernel"] == "off"
    assert "install a C compiler" in figures["kernel_advice"]
    for name, kind in {"a.jpg": "JPEG", "a.png": "PNG"}.items():
        assert_loads(folder_with(name, picture(kind)))


def no_extras():
    Path("a.parquet").touch()
    assert not any(map(importlib.util.find_spec, ("pyarrow", "s3fs"))), "this is no new environment"
    for extra, source in {"parquet": "a.parquet", "s3": "s3://data/a.tar"}.items():
        try:
            Loader(source, 1)
        except LoaderError as error:
            assert f"the {extra!r} extra" in str(error)
        else:
            raise AssertionError(f"{source} was opened")


def avif():
    import pillow_avif  # noqa: F401

    data, features.check_module = picture("AVIF"), lambda _: False  # newer Pillows would read it themselves
    assert_loads(folder_with("a.avif", data))


def bench():
    scripts = [path.stem for path in (SOURCE / "benchmarks").glob("[a-z]*.py")]
    imports = "; ".join(f"import benchmarks.{name}" for name in scripts)
    subprocess.run([sys.executable, "-c", imports], cwd=SOURCE, check=True)


def datasets():
    import datasets

    rows = datasets.Dataset.from_dict({"image": [picture()], "text": ["a photo"]})
    rows.cast_column("image", datasets.Image()).save_to_disk("saved")
    assert_loads("saved")


def docs():
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", Path("site").absolute()], cwd=SOURCE, check=True)
    assert 'id="loaderforever"' in Path("site/reference.html").read_text(encoding="utf-8")


def examples():
    data = folder_with("a.jpg", picture()).absolute()
    flags = ["--input-folder", data, "--steps=1", "--output", data.with_name("run"), "--cache", data.with_name("cache")]
    subprocess.run([sys.executable, "-m", "examples.diffusion", *flags], cwd=SOURCE, check=True)
    assert Path("run/unet/config.json").exists()


def gcs():
    assert_loads_from("gs://data/a.tar", lambda address: {"token": "anon", "endpoint_url": address})


def heic():
    import pillow_heif

    out = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), COLOUR)).save(out)
    assert_loads(folder_with("a.heic", out.getvalue()))


def hf():
    import transformers

    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "photo": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained("words")
    checked = report("check", folder_with("a.jpg", picture()), "--tokenizer", "hf:./words")
    assert checked["caption_lengths"] == [{"tokens": 2, "captions": 1}]


def http():
    assert_loads_from("{}/a.tar", lambda address: {})


def hub():
    assert_loads_from("hf://datasets/tests/data/a.tar", lambda address: {"token": False, "endpoint": address})


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"image": [picture()], "text": ["a photo"]}), "a.parquet")
    assert_loads("a.parquet")


def ray():
    import ray

    with ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000):
        assert_loads(Source(tar(), shards=Shards(ray="auto")))


def s3():
    def options(address):
        return {
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"endpoint_url": address, "region_name": "us-east-1"},
        }

    assert_loads_from("s3://data/a.tar", options)


def safetensors():
    import safetensors.torch

    latent = torch.rand(4, 2, 2)
    (batch,) = Loader(Source(folder_with("a.safetensors", safetensors.torch.save({"x": latent})), latents="."), 1)
    assert torch.equal(batch["latent"][0], latent)


for name in sys.argv[2:]:
    globals()[name]()
