"""The drop-in for SD-Latent-Interposer."""

import numpy as np
import pytest
import torch

from loaders import LatentDataset
from loaders.compat.interposer import Shard
from loaders.errors import DatasetError
from tests.helpers import npy, write_files


@pytest.fixture
def root(tmp_path):
    for n in (2, 0, 1):
        v1 = np.full((1, 4, 3, 3), n, np.float16)
        xl = np.full((1, 5, 6), -n, np.float32)
        write_files(tmp_path, {f"v1_768px/{n}.npy": npy(v1), f"xl_768px/{n}.npy": npy(xl)})
    return tmp_path


@pytest.mark.parametrize("preload", [False, True])
def test_items_are_sorted_aligned_and_the_callers_own(root, preload, caplog):
    lone = npy(np.zeros((4, 3, 3)))
    write_files(root, dict.fromkeys(["v1_768px/lone.npy", "v1_768px/sub/9.npy", "xl_768px/sub/9.npy"], lone))
    dataset = LatentDataset(["xl", "v1"], root=root, preload=preload)
    dataset[1][0].zero_()
    assert [(int(xl.mean()), int(v1.float().mean())) for xl, v1 in dataset] == [(0, 0), (-1, 1), (-2, 2)]
    assert [(each.shape, each.dtype) for each in dataset[0]] == [((1, 5, 6), torch.float32), ((4, 3, 3), torch.float16)]
    assert "file whose sample has no first image, such as 'v1_768px/lone.npy'" in caplog.text


def test_get_eval_says_when_it_uses_training_data(root, caplog):
    dataset = LatentDataset(["v1", "xl"], 768, root)
    write_files(root, {"test_v1_768px.npy": npy(np.full((1, 4, 2, 2), 7, np.float16))})
    assert [(each.shape, each.dtype) for each in dataset.get_eval()] == [
        ((1, 4, 3, 3), torch.float32),
        ((1, 1, 5, 6), torch.float32),
    ]
    assert "test_xl_768px.npy does not exist, so evaluation uses the first TRAINING" in caplog.text
    write_files(root, {"test_xl_768px.npy": npy(np.full((4, 2, 2), 8.0))})
    assert [(each.shape, float(each.mean())) for each in dataset.get_eval()] == [((1, 4, 2, 2), 7), ((1, 4, 2, 2), 8)]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_values_name_their_file(root, value):
    write_files(root, {"xl_768px/1.npy": npy(np.pad(np.full((1, 1, 1), value), ((0, 0), (0, 4), (0, 5))))})
    dataset = LatentDataset(["v1", "xl"], root=root)
    for load in (lambda: dataset[1], lambda: LatentDataset(["v1", "xl"], root=root, preload=True)):
        with pytest.raises(DatasetError, match="xl_768px/1.npy: holds"):
            load()


@pytest.mark.parametrize(
    "array, words",
    [
        (np.zeros((1, 5, 7)), r"1.npy has the shape \(1, 5, 7\), not \(1, 5, 6\), like xl_768px/0.npy"),
        (np.zeros((2, 1, 5, 6)), r"not \(C, H, W\)"),
        (np.array([{}]), "1.npy: .*object values"),
    ],
)
def test_shapes_and_types_are_checked_at_the_start(root, array, words):
    with pytest.raises(DatasetError, match=words):
        LatentDataset(["v1", "xl"], root=write_files(root, {"xl_768px/1.npy": npy(array)}))


def test_a_mistyped_spec_is_an_error(root):
    with pytest.raises(DatasetError, match="x1_768px does not exist"):
        LatentDataset(["v1", "x1"], root=root)


def test_a_shard_on_its_own(root):
    paths = {spec: root / f"{spec}_768px" / "2.npy" for spec in ("v1", "xl")}
    shard = Shard(paths)
    assert shard.exists()
    assert shard.load_latent(paths["xl"]).shape == (1, 5, 6)
    shard.preload()
    paths["v1"].unlink()
    assert not shard.exists()
    assert [int(each.max()) for each in shard.get_data()] == [2, -2]
