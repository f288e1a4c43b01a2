from pathlib import Path

from setuptools import find_packages, setup

# Data folders at the top of the checkout, installed inside the package so that they shadow nothing.
BUNDLED = {"loaders.bundled.configs": "configs", "loaders.bundled.tokenizers": "tokenizers"}

setup(
    name="text-image-loaders",
    version="0.1.0",
    description="Fast, exactly resumable text-image data loading for IPUs, CUDA GPUs and CPUs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.8",
    packages=[*find_packages(include=["loaders", "loaders.*"]), *BUNDLED],
    package_dir={"loaders": "loaders", **BUNDLED},
    package_data={
        "loaders": ["py.typed"],
        "loaders.tokenizers": ["data/*"],
        "loaders.bundled.configs": ["*.yml"],
        "loaders.bundled.tokenizers": ["*.model", "README.md"],
    },
    include_package_data=False,
    install_requires=[
        "ftfy>=6.1",
        "numpy>=1.19.5",
        "pillow>=9.1",
        "psutil>=5.9",
        "pyyaml>=5.4",
        "regex",
        "simplejpeg>=1.7",
        "threadpoolctl>=3.1",
        "torch>=2.0.1",
        "tqdm>=4.60",
        "xxhash>=3",
    ],
    extras_require={
        "avif": ["pillow-avif-plugin"],
        "bench": ["matplotlib>=3.6", "nvidia-dali-cuda130", "py-spy", "spdl", "torchvision"],
        "heic": ["pillow-heif"],
        "hf": ["transformers"],
        "parquet": ["pyarrow>=8"],
        "safetensors": ["safetensors>=0.4"],
        "test": [
            "hypothesis",
            "pillow-avif-plugin",
            "pillow-heif",
            "pyarrow>=8",
            "pytest",
            "safetensors>=0.4",
            "torchvision",
        ],
        "dev": [
            "accelerate",
            "build",
            "lightning",
            "mypy",
            "playwright",
            "ruff",
            "setuptools>=70.1",
            "transformers>=5",
            "types-psutil",
            "types-PyYAML",
            "types-regex",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["loaders = loaders.cli.main:main"]},
)
