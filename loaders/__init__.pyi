from .cache.encoder import Encoder
from .cache.settings import Cache
from .compat.dalle_dataset import TextImageDataset
from .compat.dalle_get_data import get_data
from .compat.everydream import EveryDreamBatch
from .compat.interposer import LatentDataset
from .compat.photodoodle import collate_fn, make_train_dataset
from .compat.tim import T2IDatasetMS, T2ILoader, bucket_collate_fn, get_packed_batch_sampler
from .errors import LoaderError
from .images.crop import Crop
from .images.decoding import Decoding
from .loader import Loader
from .plan.buckets import Buckets
from .plan.packs import Packs
from .plan.split import Split
from .running.budget import ErrorBudget
from .running.report import Report
from .sources.captions import Captions
from .sources.demo import demo_folder
from .sources.file_type import FileType
from .sources.picture import Picture
from .sources.shard_settings import Shards
from .sources.source import Source
from .sources.synthetic import GeneratedData, SyntheticData

__all__ = [
    "Buckets",
    "Cache",
    "Captions",
    "Crop",
    "Decoding",
    "Encoder",
    "ErrorBudget",
    "EveryDreamBatch",
    "FileType",
    "GeneratedData",
    "LatentDataset",
    "Loader",
    "LoaderError",
    "Packs",
    "Picture",
    "Report",
    "Shards",
    "Source",
    "Split",
    "SyntheticData",
    "T2IDatasetMS",
    "T2ILoader",
    "TextImageDataset",
    "bucket_collate_fn",
    "collate_fn",
    "demo_folder",
    "get_data",
    "get_packed_batch_sampler",
    "make_train_dataset",
]
