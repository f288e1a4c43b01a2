import random

import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from loaders import Crop, Loader, LoaderError
from loaders.errors import SampleError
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

    def make(workers):
        return Loader(folder, 8, image_size=16, shuffle=False, transform=transforms.Compose(steps), workers=workers)

    assert_resumes_at_every_step(make(0), lambda: make(3), epoch_count=2)
    assert len({row["image"] for step in epochs(make(2), 2) for row in step}) == 44
    assert not caplog.text


def test_draws_that_cannot_repeat_are_announced(folder, caplog):
    first_images(folder, lambda image: image.rotate(random.random()))
    assert "will not repeat" in caplog.text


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
