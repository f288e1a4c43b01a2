"""A user's transform: its results, its draws and its errors."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from loaders import Captions, Crop, Loader, LoaderError
from loaders.errors import SampleError, SettingError
from tests.helpers import assert_resumes_at_every_step, epochs


def first_images(folder, transform, **settings):
    return next(iter(Loader(folder, 3, image_size=16, shuffle=False, transform=transform, **settings)))["image"]


def test_a_full_pipeline_is_delivered_as_it_is(folder):
    steps = [transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]
    pipeline = transforms.Compose(steps)
    expected = torch.stack([pipeline(Image.open(folder / f"00{n}.jpg")) for n in range(3)])
    assert torch.equal(first_images(folder, pipeline), expected)


@pytest.mark.parametrize("transform", [lambda image: image, transforms.PILToTensor(), transforms.ToTensor()])
def test_other_sizes_are_cropped_and_resized(folder, transform):
    assert (first_images(folder, transform) - first_images(folder, None)).abs().max() < 2 / 255


@pytest.mark.parametrize("module", [transforms, v2], ids=["v1", "v2"])
def test_random_transforms_repeat_and_resume(folder, module, caplog):
    steps = [module.RandomResizedCrop(16), module.RandomHorizontalFlip(), module.ColorJitter(0.4, 0.4)]
    steps += [module.RandAugment(), transforms.ToTensor(), module.RandomErasing(), lambda x: x + torch.randn_like(x)]
    steps += [lambda x: x + torch.randint_like(x, 3) + torch.randint_like(x, low=1, high=3)]

    def make(workers):
        return Loader(folder, 8, image_size=16, shuffle=False, transform=transforms.Compose(steps), workers=workers)

    assert_resumes_at_every_step(make(0), lambda: make(3), epoch_count=2)
    assert len({row["image"] for step in epochs(make(2), 2) for row in step}) == 44
    assert not caplog.text


def turned_by_python(image):
    return image.rotate(90 * random.random())


def turned_by_numpy(image):
    return image.rotate(90 * np.random.rand())


def with_dropout(image):
    return torch.nn.functional.dropout(transforms.functional.to_tensor(image))


def numbered_by_numpy(caption, record, rng):
    return f"{caption} {np.random.randint(1000)} {torch.randint(1000, ()).item()}"


GLOBAL_DRAWS = [
    {"transform": turned_by_python},
    {"transform": turned_by_numpy},
    {"transform": with_dropout},
    {"captions": Captions(function=numbered_by_numpy)},
]


@pytest.mark.parametrize("changes", GLOBAL_DRAWS)
def test_global_draws_on_threads_stop_the_run_at_its_first_batch(folder, changes):
    with pytest.raises(SettingError, match="processes=True"):
        next(iter(Loader(folder, 4, image_size=8, workers=2, **changes)))


def test_so_does_a_draw_that_only_one_late_sample_makes(folder):
    def rarely(caption, record, rng):
        return caption + str(random.random()) if "20" in caption else caption

    with pytest.raises(SettingError, match="processes=True"):
        epochs(Loader(folder, 4, image_size=8, workers=2, shuffle=False, captions=Captions(function=rarely)))


@pytest.mark.parametrize("changes", GLOBAL_DRAWS)
def test_global_draws_repeat_in_processes_and_with_no_workers(folder, changes):
    def make(**more):
        return Loader(folder, 8, image_size=8, **changes, **more)

    before = random.getstate()
    assert_resumes_at_every_step(make(workers=2, processes=True), lambda: make(workers=0), epoch_count=2)
    assert random.getstate() == before


class AugmentingDataset:
    def __len__(self):
        return 10

    def __getitem__(self, number):
        return {"image": turned_by_python(Image.linear_gradient("L").resize((16, 16))), "text": f"slope {number}"}


def test_a_dataset_class_that_draws_is_treated_like_a_transform():
    def make(**more):
        return Loader(AugmentingDataset(), 4, image_size=8, **more)

    assert_resumes_at_every_step(make(workers=2, processes=True), lambda: make(workers=0), epoch_count=2)
    assert len({row["image"] for step in epochs(make(workers=0), 2) for row in step}) > 12
    with pytest.raises(SettingError, match="processes=True"):
        next(iter(make(workers=2)))


class WithOwnGenerator:
    def __init__(self, is_seeded):
        self.generator = np.random.default_rng()
        self.is_seeded = is_seeded

    def __call__(self, image):
        if self.is_seeded:
            self.generator = np.random.default_rng(int(torch.randint(2**31, ())))
        return image.rotate(90 * self.generator.random())


@pytest.mark.parametrize("workers", [{"workers": 0}, {"workers": 2}, {"workers": 2, "processes": True}])
def test_a_generator_of_its_own_stops_the_run(folder, workers):
    with pytest.raises(SettingError, match="seed that on each call"):
        next(iter(Loader(folder, 4, image_size=8, transform=WithOwnGenerator(False), **workers)))


def test_seeded_as_the_error_says_it_repeats_and_differs_between_epochs(folder):
    def run(**workers):
        return epochs(Loader(folder, 8, image_size=8, transform=WithOwnGenerator(True), **workers), 2)

    steps = run(workers=2, processes=True)
    assert steps == run(workers=0)
    assert len({row["image"] for step in steps for row in step}) > 30


def test_another_thread_that_draws_all_the_time_is_not_taken_for_the_transform(folder):
    done = threading.Event()

    def draw():
        while not done.wait(0.0001):
            random.random(), torch.rand(1)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        assert len(epochs(Loader(folder, 4, image_size=8, workers=2, transform=transforms.Resize(200)))) == 6
    finally:
        done.set()
        thread.join()


def test_a_training_loop_that_draws_is_not_taken_for_the_transform(folder):
    def slow(image):
        time.sleep(0.002)
        return image

    loader = Loader(folder, 2, image_size=8, workers=2, transform=slow)
    steps = 0
    for _ in loader:
        steps += 1
        for _ in range(5):
            time.sleep(0.001 * random.random())
    assert steps == 11
    assert loader._cursor.feed.builder._repeatability._cues[0]


def test_a_transform_that_normalises_is_not_scaled_again(folder):
    normalising = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(SampleError, match="value_range"):
        first_images(folder, normalising, value_range=(-1, 1))
    scaled = first_images(folder, transforms.ToTensor(), value_range=(-1, 1))
    assert torch.allclose(scaled, first_images(folder, transforms.ToTensor()) * 2 - 1, atol=1e-6)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bug_is_raised_with_its_sample_and_cause(folder, workers):
    def broken(image):
        raise OSError("my own bug")

    with pytest.raises(SampleError, match="000.jpg: OSError: my own bug") as caught:
        first_images(folder, broken, workers=workers)
    assert isinstance(caught.value.__cause__, OSError)


def test_unusable_results_are_explained(folder):
    with pytest.raises(SampleError, match="must return a PIL image .* not NoneType"):
        first_images(folder, lambda image: None)
    with pytest.raises(SampleError, match="returned floats but dtype is uint8"):
        first_images(folder, transforms.ToTensor(), dtype="uint8")


def test_even_one_of_our_own_errors_in_a_transform_gets_the_samples_key(folder):
    with pytest.raises(LoaderError, match="000.jpg: SettingError: Crop.flip") as caught:
        list(Loader(folder, 4, shuffle=False, transform=lambda image: Crop(flip=2)))
    assert isinstance(caught.value.__cause__, ValueError)
