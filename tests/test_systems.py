"""What differs between systems and devices. `make wine` also runs these on Python for Windows."""

import ast
import gc
import os
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import loaders
from loaders import Cache, Loader, Source, extras, system
from loaders.cache.model import own_random_numbers
from loaders.diagnostics import inventory, list_caches
from loaders.errors import DeviceError, SettingError
from loaders.sources.strings import Strings
from loaders.storage import files, locks
from loaders.storage.spool import Spool
from loaders.storage.writing import write_whole
from tests.helpers import epochs, json_lines, run_python, samples_of, write_files, write_pairs
from tests.shards import make, write_tars

AWKWARD = b"a\r\nb\n\x1a"  # Windows' text mode changes line ends, and takes the last byte for the file's end.


def public_names_in(file_name):
    """Returns what a module of `system` defines. It is parsed, since each can be imported only on its own system."""
    names = set()
    for node in ast.parse(Path(system.__file__).with_name(file_name).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign):
            names.add(node.target.id)
        elif isinstance(node, ast.Assign):
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
    return {name for name in names if not name.startswith("_")}


def test_every_name_has_its_twin_on_windows():
    assert "pread" in public_names_in("posix.py")
    assert public_names_in("windows.py") == public_names_in("posix.py")


def test_bytes_are_written_and_read_as_they_are(tmp_path, routines):
    path = str(tmp_path / "a é 写")
    for offset in (0, len(AWKWARD)):
        with locks.open_for_writing(path) as descriptor:
            assert system.pwrite(descriptor, AWKWARD, offset) == len(AWKWARD)
    assert files.read_file(path, 99) == AWKWARD * 2
    assert files.read_range(path, 1, 8) == (AWKWARD * 2)[1:8]
    assert files.try_reading([path], 99) == [AWKWARD * 2 if loaders.native.files else None]


def test_threads_share_a_descriptor(tmp_path):
    spool = Spool(str(tmp_path), 1 << 20)

    def round_trip(number):
        data = b"%d" % number + AWKWARD
        return spool.read(spool.write(data), len(data)) == data

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(400)))


def test_an_edit_shows_though_size_and_time_are_put_back(tmp_path, routines):
    path = write_files(tmp_path, {"a": "one"}) / "a"
    (before,) = files.statuses([str(path)])
    time.sleep(0.05)
    path.write_bytes(b"two")
    os.utime(path, ns=(before[1], before[1]))
    (after,) = files.statuses([str(path)])
    assert after[1:] == before[1:]
    assert before[0] < after[0] == files.full_status(str(path))[0]
    assert abs(after[0] - time.time_ns()) < 60e9


def test_a_file_is_replaced_once_its_reader_is_done(tmp_path):
    path = write_files(tmp_path, {"a": "old"}) / "a"
    with ThreadPoolExecutor(1) as pool:
        with open(path, "rb") as reader:
            writing = pool.submit(write_whole, path, b"new")
            time.sleep(0.1)
            assert reader.read() == b"old"
        writing.result()
    assert path.read_bytes() == b"new"
    assert os.listdir(tmp_path) == ["a"]


def test_a_lock_has_one_holder_and_waiting_leaves_its_time_alone(tmp_path):
    path = str(tmp_path / "lock")
    with locks.locked(path, 0) as first:
        os.utime(path, (1e9, 1e9))
        with locks.locked(path, 0.01) as second:
            assert first
            assert not second
            assert os.stat(path).st_mtime == 1e9
    with locks.locked(path, 0) as third:
        assert third


def test_a_name_that_is_not_utf8_can_be_read_from_any_systems_index():
    names = ["caf\udce9.jpg", "写真/é.jpg"]
    column = Strings(names)
    assert list(column) == names
    assert column.data.startswith(b"caf\xe9.jpg\0")


def test_keys_have_forward_slashes_and_the_disks_spelling(tmp_path):
    root = write_pairs(tmp_path / "my sets é" / "Dogs" / "写真", 3).parents[1]
    keys = [f"Dogs/写真/00{n}.jpg" for n in range(3)]
    assert [key for key, _ in samples_of(root)] == keys
    listed = ["Dogs\\写真\\000.jpg", "dogs/写真/001.JPG", str(root / keys[2]), keys[2]]
    write_files(root, {"list.jsonl": json_lines(*({"image": each, "caption": "a"} for each in listed))})
    assert [key for key, _ in samples_of(root / "list.jsonl")] == [*keys, keys[2]]
    records = [{"image": root / key, "text": "a"} for key in keys]
    assert [key for key, _ in samples_of(records)] == [(root / key).as_posix() for key in keys]
    assert keys[1] not in dict(samples_of(Source(root, layout="sidecar"), exclude=[str(root / keys[1])]))


def test_a_cache_and_an_index_that_no_job_holds_can_be_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "IN_USE_SECONDS", -60)
    loader = make(write_tars(tmp_path / "tars", 2), shards={"index": tmp_path / "kept"}, cache=tmp_path / "kept")
    assert len(epochs(loader, 2)) == 10
    assert loader.stats.cached
    del loader
    gc.collect()
    (held,) = list_caches(tmp_path / "kept").values()
    assert {each.kind for each in held} == {"index", "pixels", "shard"}
    assert all(each.remove(-60) for each in held)
    assert os.listdir(tmp_path / "kept") == ["lock"]


def test_any_torch_device_gets_every_tensor(tmp_path):
    write_pairs(tmp_path, 6)
    cache = Cache(tmp_path / ".cache")
    for device in ("meta", torch.device("meta")):
        loader, host = (
            Loader(tmp_path, 4, image_size=16, tokenizer="simple", cache=cache, device=each) for each in (device, "cpu")
        )
        for batch, expected in zip([*loader, *loader], [*host, *host]):
            tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
            assert {"image", "tokens", "valid"} <= set(tensors)
            assert batch["key"] == expected["key"]
            for name, tensor in tensors.items():
                assert tensor.is_meta
                assert (tensor.shape, tensor.dtype) == (expected[name].shape, expected[name].dtype)
        assert loader.state_dict() == host.state_dict()
        assert loader.stats.cached


@pytest.mark.tooling
def test_an_accelerator_on_such_a_device(folder, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate.Accelerator, "device", torch.device("meta"))
    accelerator = accelerate.Accelerator(cpu=True)
    seen = [
        (batch["image"].is_meta, accelerator.gradient_state.end_of_dataloader)
        for batch in Loader(folder, 11, image_size=8, device=accelerator)
    ]
    assert seen == [(True, False), (True, True)]


def test_a_device_that_is_absent_is_an_error(folder):
    with pytest.raises(DeviceError, match="device hpu was asked for, but torch .* cannot use it"):
        Loader(folder, 4, device="hpu")


def test_a_type_that_the_device_lacks_is_named(folder, tmp_path, monkeypatch):
    def refusing(tensor, *arguments, to=torch.Tensor.to, **more):
        if arguments == ("meta",) and tensor.dtype in (torch.float64, torch.bfloat16):
            raise TypeError("the framework does not support it")
        return to(tensor, *arguments, **more)

    monkeypatch.setattr(torch.Tensor, "to", refusing)
    with pytest.raises(DeviceError, match="meta cannot hold torch.bfloat16; choose another dtype"):
        Loader(folder, 4, dtype="bfloat16", device="meta")
    records = [{"image": folder / "000.jpg", "text": "a", "score": 0.1, "box": [0.5, 0.25]}]
    assert next(iter(Loader(Source(records, columns=["score", "box"]), 1, device="meta")))["box"].is_meta


def test_an_encoder_leaves_that_devices_random_numbers_alone(monkeypatch):
    own = torch.Generator().manual_seed(1)
    backend = types.SimpleNamespace(
        get_rng_state=own.get_state, set_rng_state=own.set_state, manual_seed=own.manual_seed
    )
    monkeypatch.setattr(torch, "mps", backend, raising=False)
    with own_random_numbers(7, "mps:0"):
        assert own.initial_seed() == 7
    assert own.initial_seed() == 1


def test_a_failed_import_shows_its_cause(tmp_path):
    write_files(tmp_path, {"numpy.py": "import os\nos.no_such_call()", "torch.py": "import numpy"})
    done = run_python("-c", "from loaders import Loader", path=[tmp_path])
    assert "importing loaders.Loader failed: module 'os' has no attribute 'no_such_call'" in done.stderr
    assert 'numpy.py", line 2' in done.stderr
    assert not hasattr(loaders, "no_such_name")


def test_an_extra_that_is_there_but_broken_says_so(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_files(tmp_path, {"broken_extra.py": "raise ImportError('DLL load failed')"}))
    with pytest.raises(SettingError, match="installed but cannot be imported: DLL load failed"):
        extras.import_extra("broken_extra", "parquet", "a table")
