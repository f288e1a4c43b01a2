"""Checkpoints that are whole or absent, whenever the run is killed."""

from __future__ import annotations

import shutil
from pathlib import Path

from accelerate import Accelerator


def save(accelerator: Accelerator, folder: Path, step: int) -> None:
    accelerator.save_state(str(folder / "draft"))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "draft").rename(folder / f"step-{step}")
        for older in _steps(folder)[:-1]:
            shutil.rmtree(folder / f"step-{older}")
    accelerator.wait_for_everyone()


def resume(accelerator: Accelerator, folder: Path) -> int:
    """Restores the latest one, and returns its step; 0 if there is none."""
    steps = _steps(folder)
    if steps:
        accelerator.load_state(str(folder / f"step-{steps[-1]}"))
    return max(steps, default=0)


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("step-[0-9]*"))
