import contextlib
import functools
import gzip
import io
import json
import os
import subprocess
import sys
import threading
import time
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image

from loaders import Decoding, ErrorBudget, Loader, Source, native
from loaders.building.opening import open_source
from loaders.images.crop import whole_picture
from loaders.images.decode import open_picture
from loaders.images.opened_many import OpenedMany
from loaders.images.render import Target, render_one
from loaders.tokenizers import SimpleTokenizer

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
DOUBLE = ROOT / "tests" / "double"

clip = functools.lru_cache(maxsize=None)(SimpleTokenizer)

LENIENT = ErrorBudget(share=1)  # for sets that are mostly faults


def hugging_face_clip(transformers, **options):
    """The real class and vocabulary, from the merges that this package ships."""
    (merges_file,) = (ROOT / "loaders" / "tokenizers" / "data").glob("*.gz")
    merges = [tuple(line.split()) for line in gzip.decompress(merges_file.read_bytes()).decode().split("\n")[1:48895]]
    letters = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
    symbols = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocab = {symbol: token for token, symbol in enumerate([*symbols, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, **options)


def picture(width, height, seed=0, grain=8):
    """Smooth random colours, so that any shift, flip or turn shows."""
    coarse = np.random.RandomState(seed).randint(0, 256, (height // grain + 2, width // grain + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_pairs(folder, count, damaged=()):
    """Every caption of image n ends with n."""
    for n in range(count):
        jpeg = encoded(picture(40 + n % 3 * 12, 48, seed=n), quality=90)
        captions = f"a photo {n}\na picture {n}\nan image {n}\n"
        write_files(folder, {f"{n:03d}.jpg": jpeg[:-200] if n in damaged else jpeg, f"{n:03d}.txt": captions})
    return folder


def write_shapes(folder, sizes, damaged=()):
    """Image n has sizes[n], as (height, width). A damaged one keeps its header."""
    for n, (height, width) in enumerate(sizes):
        jpeg = encoded(picture(width, height, seed=n), quality=90)
        captions = f"photo {n}, red, blue, green\npicture {n}, near, far\n"
        write_files(folder, {f"{n:03d}.jpg": jpeg[:-100] if n in damaged else jpeg, f"{n:03d}.txt": captions})
    return folder


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def npy(array, **options):
    out = io.BytesIO()
    np.save(out, array, **options)
    return out.getvalue()


def wav(number, length=None):
    """Returns a sound whose frames all hold its number. Odd ones are twice as long."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.full(length or 10 + 10 * (number % 2), number, "<i2").tobytes())
    return file.getvalue()


def ruler(height, width):
    """Red counts rows and green counts columns, both over 0..255, so a crop shows where it was taken."""
    red, green = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij")
    return Image.fromarray(np.rint(np.dstack((red, green, red * 0)) * 255).astype(np.uint8))


def channels_last(image):
    return image.permute(1, 2, 0).numpy()


def valid_rows(steps):
    return [row for step in steps for row in step if row["valid"]]


@contextlib.contextmanager
def using_routines(name):
    try:
        with mock.patch.dict(os.environ, LOADERS_KERNEL=name):
            native.load()
            yield
    finally:
        native.load()


def rendered(data, choose_box, size=None, decoding=Decoding(), interpolation="bilinear"):
    """(H, W, 3) pixels, made as a loader makes them. The size is the picture's own unless one is given."""
    opened = open_picture(data, decoding)
    box, target = choose_box(opened.upright_size), Target.fresh(size or opened.upright_size)
    return render_one(opened, box, target, interpolation).transpose(1, 2, 0)


def reduction_for(data, box, size):
    alone = OpenedMany.of([open_picture(data, Decoding())])
    return alone.reduced_for(np.array([box]), np.array([size]), ["bilinear"]).reductions[0]


def decode_upright(data, decoding=Decoding()):
    return rendered(data, whole_picture, None, decoding)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def samples_of(source, **settings):
    """One epoch's (key, caption), in order."""
    loader = Loader(source, 8, **{"image_size": 4, "shuffle": False, **settings})
    return [(row["key"], row["caption"]) for row in valid_rows(epochs(loader))]


def open_folder(folder):
    return open_source(Source(folder))


def psnr(a, b):
    error = np.mean((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-6))


def rows(batch):
    """One comparable value per row, of a Loader's dict or get_data's pair."""
    if isinstance(batch, dict):
        columns = [rows(column) if isinstance(column, dict) else map(_comparable, column) for column in batch.values()]
        return [dict(zip(batch, cells)) for cells in zip(*columns)]
    return list(zip(*[map(_comparable, column) for column in batch]))


def _comparable(cell):
    if isinstance(cell, list):
        return list(map(_comparable, cell))
    if not isinstance(cell, torch.Tensor):
        return cell
    return cell.tolist() if cell.numel() <= 2 else (tuple(cell.shape), cell.cpu().double().numpy().tobytes())


def epochs(loader, count=1):
    return [rows(batch) for _ in range(count) for batch in loader]


def state_details(state):
    """The part of a state that varies with the settings and the history."""
    return json.loads(state["fingerprint"]["dataset"])


def with_details(state, details):
    return {**state, "fingerprint": {"dataset": json.dumps(details)}}


def as_version_1(state):
    """The same position and settings, as release 3695c95 saved them."""
    return {**state, "version": 1, "fingerprint": state_details(state)["fingerprint"]}


def take(loader, steps):
    """The next steps. If the last loop is left in mid-epoch after two or more, the one after it is a new epoch."""
    taken = []
    while len(taken) < steps:
        for batch in loader:
            taken.append(rows(batch))
            if len(taken) == steps:
                break
    return taken


def assert_resumes_at_every_step(loader, make_other, epoch_count=3):
    states, unbroken = [loader.state_dict()], []
    for _ in range(epoch_count):
        for batch in loader:
            unbroken.append(rows(batch))
            states.append(loader.state_dict())
    assert len(unbroken) == epoch_count * len(loader)
    for done, state in enumerate(states[:-1]):
        restored = make_other()
        restored.load_state_dict(state)
        assert take(restored, len(unbroken) - done) == unbroken[done:], f"restored after {done} steps"


def dalle_configs(folder, **changes):
    usual = {"batch_size": 2, "text_seq_len": 8, "truncate_captions": True, "dataloader_workers": 2, "byteio": True}
    return {**usual, "input_folder": folder and str(folder), "device": "cpu", **changes}


def sample_numbers(tokens):
    """Which of write_pairs' samples each row of CLIP tokens belongs to."""
    return [int("".join(filter(str.isdigit, clip().decode(row)))) for row in tokens]


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("loaders-")]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_python(*arguments, path=(), cwd=ROOT, within=(), **variables):
    search_path = os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [*within, sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": search_path, **variables},
    )


def torchrun(meeting, processes, *command):
    """With gloo on the loopback interface. The ranks meet in the file `meeting`."""
    options = [f"--nproc-per-node={processes}", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}", "--rdzv-conf=store_type=file"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    return run_python("-m", "torch.distributed.run", *options, *command, **variables)
