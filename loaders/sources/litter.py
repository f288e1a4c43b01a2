"""Files and folders that lie among samples but are none, in a folder and in a tar alike."""

from __future__ import annotations

from loaders.sources.reasons import SYSTEM, TRAINER_FILE

_NAMES = {
    **dict.fromkeys(("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "$RECYCLE.BIN", "lost+found"), SYSTEM),
    **dict.fromkeys(("_latent_cache", "_t_e_cache", "_clip_vision_cache", "_controls"), TRAINER_FILE),
}
_TRAINER_SUFFIXES = ("-masklabel", "-condlabel")


def litter_name(name: str) -> str | None:
    """Why a file or folder of this name holds no sample."""
    return SYSTEM if name[:1] == "." and name != ".." else _NAMES.get(name)


def is_trainers_picture(name: str) -> bool:
    """A pattern may still ask for it."""
    return name.rpartition(".")[0].endswith(_TRAINER_SUFFIXES)


def litter_in(path: str, rules: int) -> bool:
    """For a member of an archive."""
    if rules == 1:
        return path.rpartition("/")[2].startswith(".") or path.startswith("__MACOSX/")
    return any(litter_name(part) for part in path.split("/") if part != ".")
