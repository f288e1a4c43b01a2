"""Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs."""

from loaders.cache.encoder import Encoder
from loaders.cache.settings import Cache
from loaders.compat.dalle_dataset import TextImageDataset
from loaders.compat.dalle_get_data import get_data
from loaders.compat.everydream import EveryDreamBatch
from loaders.compat.interposer import LatentDataset
from loaders.compat.photodoodle import collate_fn, make_train_dataset
from loaders.compat.tim import T2IDatasetMS, T2ILoader, bucket_collate_fn, get_packed_batch_sampler
from loaders.engine.budget import ErrorBudget
from loaders.errors import LoaderError
from loaders.images.crop import Crop
from loaders.images.decoding import Decoding
from loaders.loader import Loader
from loaders.plan.buckets import Buckets
from loaders.plan.packs import Packs
from loaders.plan.split import Split
from loaders.sources.captions import Captions
from loaders.sources.shards.settings import Shards
from loaders.sources.source import Source
from loaders.sources.synthetic import GeneratedData, SyntheticData

__all__ = [
    "Buckets",
    "Cache",
    "Captions",
    "Crop",
    "Decoding",
    "Encoder",
    "ErrorBudget",
    "EveryDreamBatch",
    "GeneratedData",
    "LatentDataset",
    "Loader",
    "LoaderError",
    "Packs",
    "Shards",
    "Source",
    "Split",
    "SyntheticData",
    "T2IDatasetMS",
    "T2ILoader",
    "TextImageDataset",
    "bucket_collate_fn",
    "collate_fn",
    "get_data",
    "get_packed_batch_sampler",
    "make_train_dataset",
]
