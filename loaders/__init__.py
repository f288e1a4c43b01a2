"""Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs."""

from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.dalle_get_data import get_data
from loaders.errors import LoaderError
from loaders.images.crop import Crop
from loaders.loader import Loader
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.sources.captions import Captions
from loaders.sources.source import Source
from loaders.sources.synthetic import GeneratedData, SyntheticData

__all__ = [
    "Buckets",
    "Captions",
    "Crop",
    "GeneratedData",
    "Loader",
    "LoaderError",
    "Packs",
    "Source",
    "Split",
    "SyntheticData",
    "TextImageDataset",
    "get_data",
]
