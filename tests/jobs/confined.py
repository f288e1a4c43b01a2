"""Runs the command in the ways that could need shared memory or the home folder, and prints the exit codes."""

import sys

from loaders.cli.main import main

if __name__ == "__main__":
    large = "--batch-size 32 --image-size 512 --steps 2"  # 100 MB a batch
    runs = [
        f"--device cpu {large}",
        f"--device cpu {large} --worker-processes",
        f"--device ipu {large} --async-dataloader false",
        f"--device ipu {large}",
        "--device ipu --batch-size 32 --byteio --steps 2",
        f"check {sys.argv[1]}",
        f"check {sys.argv[2]}",
    ]
    print([main(run.split()) for run in runs])
