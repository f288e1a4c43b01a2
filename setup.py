from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Data folders at the top of the checkout, installed inside the package so that they shadow nothing.
BUNDLED = {"loaders.bundled.configs": "configs", "loaders.bundled.tokenizers": "tokenizers"}

# Fused multiply-adds would round the filters' weights differently on some processors.
GNU_FLAGS = ["-O3", "-ffp-contract=off"]
FLAGS = {
    "unix": [*GNU_FLAGS, "-fvisibility=hidden"],
    # GCC for Windows puts AVX2 vectors on a stack that it has not aligned for them.
    "mingw32": [*GNU_FLAGS, "-Wa,-muse-unaligned-vector-move"],
    "msvc": ["/O2", "/std:c11", "/fp:precise"],
}
# They are optional: without a compiler, libraries and Python do their work.
FOLDERS = {"images._kernel": "kernel", "storage._files": "kernel/storage", "_text": "kernel/text"}
HEADERS = glob("kernel/**/*.h", recursive=True)
EXTENSIONS = [
    Extension(f"loaders.{name}", sorted(glob(f"{folder}/*.c")), depends=HEADERS, optional=True)
    for name, folder in FOLDERS.items()
]


class BuildWithOwnFlags(build_ext):
    def build_extension(self, extension: Extension) -> None:
        extension.extra_compile_args = FLAGS.get(self.compiler.compiler_type, GNU_FLAGS)
        super().build_extension(extension)


EXTRAS = {
    "avif": ["pillow-avif-plugin"],
    "datasets": ["datasets"],
    "docs": ["mkdocs>=1.6,<2", "mkdocs-material"],
    "examples": ["accelerate", "diffusers", "transformers"],
    "gcs": ["gcsfs"],
    "heic": ["pillow-heif"],
    "hf": ["transformers"],
    "http": ["aiohttp", "fsspec"],
    "hub": ["fsspec", "huggingface_hub"],
    "parquet": ["pyarrow>=8"],
    "ray": ["ray"],
    "s3": ["s3fs"],
    "safetensors": ["safetensors>=0.4"],
}


def including(extras: str, *packages: str) -> list:
    return [*packages, *(package for extra in extras.split() for package in EXTRAS[extra])]


EXTRAS["bench"] = including(
    "datasets examples parquet s3",
    "nvidia-dali-cuda130",
    "open_clip_torch",
    "py-spy",
    "spdl",
    "torchvision",
    "webdataset",
)
EXTRAS["test"] = including("avif heic parquet s3 safetensors", "hypothesis", "pytest", "torchvision")
EXTRAS["dev"] = [
    *including("datasets docs examples ray", "lightning", "playwright", "transformers>=5", "webdataset"),
    "open_clip_torch",
    *("build", "import-linter>=2.18", "mypy", "ruff", "types-psutil", "types-PyYAML", "types-regex", "types-tqdm"),
    *("pytest-xdist>=3.8", "uv"),
]

setup(
    name="text-image-loaders",
    version="0.1.0",
    description="Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE", "NOTICE"],
    python_requires=">=3.8",
    packages=[*find_packages(include=["loaders", "loaders.*"]), *BUNDLED],
    package_dir={"loaders": "loaders", **BUNDLED},
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": BuildWithOwnFlags},
    package_data={
        "loaders.cli.check": ["templates/*"],
        "loaders.images": ["*.pyi"],
        "loaders.storage": ["*.pyi"],
        "loaders": ["py.typed", "*.pyi"],
        "loaders.tokenizers": ["data/*"],
        "loaders.bundled.configs": ["*.yml"],
        "loaders.bundled.tokenizers": ["*.model", "README.md"],
    },
    include_package_data=False,
    install_requires=[
        "braceexpand",
        "filelock>=3.30; sys_platform == 'win32'",
        "ftfy>=6.0.3",
        "jinja2>=3",
        "lazy_loader>=0.4",
        "numpy>=1.19.5",
        "pillow>=9.1",
        "platformdirs>=3; sys_platform == 'win32'",
        "psutil>=5.9",
        "pyyaml>=5.4",
        "regex",
        "simplejpeg>=1.7",
        "threadpoolctl>=3.1",
        "tomli; python_version < '3.11'",
        "torch>=2.0.1",
        "tqdm>=4.60",
        "xxhash>=3",
        "zlib-ng>=0.4",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["loaders = loaders.cli.entry:run"]},
)
