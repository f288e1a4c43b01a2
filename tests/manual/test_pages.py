"""Runs the docs' code samples in a folder that holds the datasets that they name, and follows their links."""

import importlib
import json
import logging
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from loaders.cli.main import main
from tests.helpers import (
    ROOT,
    encoded,
    hugging_face_clip,
    json_lines,
    npy,
    picture,
    wav,
    write_files,
    write_pairs,
    write_shapes,
)
from tests.shards import tar_bytes, write_tars

PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# What this machine lacks, and what stands in for it.
STAND_INS = {"s3://data/": "", "..01242}": "..00001}", " --ray auto": "", "/shared/cache": "cache"}
if not torch.cuda.is_available():
    STAND_INS.update({'device="cuda"': 'device="cpu"', "--device cuda": "--device cpu"})

# These pages' samples also run where only the package's own dependencies are installed.
PLAIN_PAGES = ("docs/recipes.md", "docs/samples.md")
NEEDS_TOOLING = re.compile(r"import datasets|\bvae\b")
TUTORIAL = "docs/tutorial.md"  # It brings its own photos, and has a test of its own.
REFERENCE = "docs/reference.md"  # Its examples are tested with their docstrings.
# A sample whose first line is a file's name is saved under that name, for the page's commands to use.
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def samples(page):
    """Returns the language and the code of each of a page's samples."""
    text = PAGES[page].read_text()
    for real, stand_in in STAND_INS.items():
        text = text.replace(real, stand_in)
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def chat(pictures):
    question = {"role": "user", "content": [*[{"type": "image"}] * pictures, {"type": "text", "text": "What?"}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Photos."}]}
    return {"images": [f"photos/00{n}.jpg" for n in range(pictures)], "messages": [question, answer]}


def write_datasets(folder):
    for name in ("cats", "dogs", "web", "mine", "subject", "others", "animals/fox", "edits/after", "edits/before"):
        write_pairs(folder / name, 3)
    write_pairs(folder / "edits/masks", 3)
    photos = sorted(path.name for path in write_pairs(folder / "photos", 40).glob("*.jpg"))
    for number, shard in enumerate(sorted(write_tars(folder / "cc12m", 2).iterdir())):
        shard.rename(shard.with_name(f"{number:05d}.tar"))
    large = (write_shapes(folder / "large", [(256, 256)]) / "000.jpg").read_bytes()
    edit = {"target": "photos/000.jpg", "source": "photos/003.jpg", "mask": "photos/006.jpg", "caption": "an edit"}
    files = {
        "laion/0.tar": tar_bytes({"a.jpg": large, "a.txt": "a photo", "a.json": '{"similarity": 0.4}'}),
        "set.jsonl": json_lines(*[{"image": f"photos/{name}", "caption": "a photo"} for name in photos[:5]]),
        "labelled.jsonl": json_lines(
            {"image": "photos/000.jpg", "caption": "a", "label": 3, "scores": {"aesthetic": 5}}
        ),
        **{f"sounds/{name}.wav": wav(0, 8000 * seconds) for name, seconds in zip("abc", (1, 1, 2))},
        **{f"sounds/{name}.jpg": large for name in "abc"},
        **{f"sounds/{name}.txt": "a hum" for name in "abc"},
        "set.csv": "image,alt\nlarge/000.jpg,a photo\n",
        "chats.jsonl": json_lines(*map(chat, range(4))),
        "batches.json": "[[0, 3], [1, 2, 4]]",
        "edits.jsonl": json_lines(edit),
        "train.py": "import loaders\ndef make_loader(): return loaders.Loader('photos/', 4, cache='cache/')",
        **{f"latents/{name}_768px/0.npy": npy(np.zeros((4, 2, 2), "f")) for name in ("v1", "xl")},
    }
    (folder / "large/000.txt").unlink()
    write_files(folder, files)
    write_recipe_datasets(folder, large)


def write_recipe_datasets(folder, photo):
    for name in ("control/photos", "control/edges", "masked"):
        write_pairs(folder / name, 3)
    mask = encoded(picture(40, 48), "PNG")
    encoded_sample = {
        "1.jpg": photo,
        "1.txt": "a",
        "1.latent.npy": npy(np.ones((4, 2, 2))),
        "1.t5.npy": npy(np.ones((7, 3))),
    }
    scraped = {
        f"000{n}.{end}": content for n in (1, 2) for end, content in (("jpg", photo), ("txt", "a"), ("long.txt", "b"))
    }
    pair = {"jpg_0": "photos/000.jpg", "jpg_1": "photos/003.jpg", "caption": "a"}
    files = {
        **dict.fromkeys(("classes/cat/1.jpg", "classes/owl/1.jpg", "masked/001_ref1.jpg"), photo),
        "masked/000-masklabel.png": mask,
        "encoded/0.tar": tar_bytes(encoded_sample),
        "scraped/0.tar": tar_bytes(scraped),
        "scores.csv": "key,aesthetic\n0001,7.5\n0002,3\n",
        "references.jsonl": json_lines({"target": "photos/000.jpg", "refs": ["photos/001.jpg"] * 2, "caption": "a"}),
        "votes.jsonl": json_lines({**pair, "label_0": 1}, {**pair, "label_0": 0.5}),
    }
    write_files(folder, files)


def save_dataset(folder):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"image": [encoded(picture(40, 48))] * 2, "text": ["a photo", "a"]})
    rows.cast_column("image", datasets.Image()).save_to_disk(folder)


def users_models():
    transformers = pytest.importorskip("transformers")
    diffusers = pytest.importorskip("diffusers")
    clip = hugging_face_clip(transformers)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)).eval()
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(
        block_out_channels=[2] * 4, norm_num_groups=1, mid_block_add_attention=False, **blocks
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = {"vae": vae.eval().to(device), "text_encoder": text_encoder.to(device)}
    return {"clip": clip, "t5": clip, "tokenizer": clip, **models}


def users_encoders():
    transformers = pytest.importorskip("transformers")
    models = users_models()

    def encode_prompt(captions, pictures=None):
        tokens = models["clip"](captions, padding=True, return_tensors="pt").to(models["text_encoder"].device)
        states = models["text_encoder"](**tokens).last_hidden_state
        if pictures is not None:
            states = states + pictures.mean((1, 2, 3))[:, None, None]
        return states, tokens.attention_mask

    def encode_text(batch):
        states, mask = encode_prompt(batch["caption"])
        return [row[kept.bool()] for row, kept in zip(states, mask)]

    template = (
        "{% for turn in messages %}{% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    )
    tokenizer = hugging_face_clip(transformers, extra_special_tokens={"image_token": "<image>"})
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    return {
        "encode_images": lambda batch: models["vae"].encode(batch["image"]).latent_dist.parameters,
        "encode_text": encode_text,
        "encode_prompt": encode_prompt,
        "processor": transformers.LlavaProcessor(pictures, tokenizer, patch_size=14, chat_template=template),
    }


def users_trainables():
    transformers = pytest.importorskip("transformers")
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 1, 1)

        def training_step(self, batch):
            return self.layer(batch["image"]).square().mean()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def collate(rows):
        images = torch.stack([row["image"] for row in rows])
        return {"pixel_values": images, "labels": torch.tensor([len(row["caption"]) % 2 for row in rows])}

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    every = {"save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    return {
        "module": Module(),
        "collate": collate,
        "classifier": transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)),
        "arguments": transformers.TrainingArguments("out", max_steps=6, report_to=[], **every),
    }


USERS_OWN = dict.fromkeys(("docs/caches.md", "docs/batches.md", "docs/recipes.md"), users_models)
USERS_OWN.update({"docs/models.md": users_encoders, "docs/trainers.md": users_trainables})


def run_line(line):
    """Runs a shell line in this process. Of one that installs, builds or trains, it checks only the names."""
    line = re.sub(r"^torchrun --nproc-per-node \d+", "python", line)
    line = re.sub(r"^(python --no-python )?loaders ", "python run.py ", line)
    words = shlex.split(line, comments=True)
    if words[:2] == ["python", "run.py"]:
        assert main(words[2:]) == 0, line
    elif words[:2] == ["python", "-m"]:
        importlib.import_module(f"{words[2]}.options").parse(words[3:])
    elif words[0] == "python":
        with mock.patch("sys.argv", words[1:]):
            runpy.run_path(words[1], run_name="__main__")
    elif words[0] == "rm":
        Path(words[1]).unlink()
    elif words[:2] == ["make", "bench"]:
        script = dict(word.split("=", 1) for word in words[2:]).get("BENCH", "peers")
        assert (ROOT / "benchmarks" / f"{script}.py").exists(), line
    elif words[:2] == ["pip", "install"]:
        for extra in re.findall(r"\w+", words[-1]):
            assert f'"{extra}"' in (ROOT / "setup.py").read_text(), line
    else:
        assert words[0] == "make", f"nothing here can run {line!r}"
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), line
        assert all((ROOT / path).exists() for path in re.findall(r"tests/[\w/.]+", line)), line


def run_samples(page, chosen, names):
    """Runs the chosen samples in order, with `names` as their globals."""
    for _, code in chosen:
        if named := FILE_NAME.match(code):
            Path(named[1]).write_text(code)
    for language, code in chosen:
        if language == "python":
            if not FILE_NAME.match(code):
                exec(compile(code, page, "exec"), names)
        elif language == "sh":
            for line in code.splitlines():
                run_line(line)
        elif language == "toml":
            Path("dataset.toml").write_text(code)
        else:
            assert language == "json"
            assert json.loads(code)


def is_plain(page, sample):
    return page in PLAIN_PAGES and not NEEDS_TOOLING.search(sample[1])


@pytest.fixture
def among_datasets(tmp_path, monkeypatch, no_poptorch):
    write_datasets(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    for script in tmp_path.glob("*.py"):  # The next page may have another of this name.
        sys.modules.pop(script.stem, None)


def tooling_samples(page):
    return [sample for sample in samples(page) if not is_plain(page, sample)]


@pytest.mark.tooling
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (TUTORIAL, REFERENCE) and tooling_samples(page)]
)
def test_the_samples_run(page, among_datasets):
    names = USERS_OWN.get(page, dict)()
    if page == "docs/recipes.md":
        save_dataset("saved")
    run_samples(page, tooling_samples(page), names)


@pytest.mark.parametrize("page", PLAIN_PAGES)
def test_the_samples_that_need_no_tooling_run(page, among_datasets):
    run_samples(page, [sample for sample in samples(page) if is_plain(page, sample)], {})


def test_the_tutorial_resumes_with_the_same_losses(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    run_samples(TUTORIAL, samples(TUTORIAL), {})
    printed = capsys.readouterr().out
    assert "Passed: 0 errors, 0 warnings" in printed
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert Path("check.html").exists()

    lines = re.findall(r"^step (\d+), epoch \d+, loss (.*)", printed, re.MULTILINE)
    assert [step for step, _ in lines] == ["25", "50", "75", "100"] * 2
    assert lines[:4] == lines[4:]
    assert float(lines[3][1]) < float(lines[0][1])
    counts = re.findall(r"^(\d+) of (\d+) samples came from the cache", printed, re.MULTILINE)
    assert [int(total) - int(cached) for cached, total in counts] == [100, 0, 0]


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("README.md", REFERENCE)])
def test_the_page_opens_with_code(page):
    before, fence, _ = PAGES[page].read_text().partition("\n```")
    assert fence
    assert len(before.split()) < 100


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"(?:\]\(|src=\")(?!http)([^)\"]+)", PAGES[page].read_text()):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"].read_text()] == ["README.md"]
