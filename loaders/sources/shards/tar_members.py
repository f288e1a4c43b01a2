"""Walks a tar file once, from start to end."""

from __future__ import annotations

import io
import posixpath
import tarfile
from typing import Any, Iterator, NamedTuple

from loaders.errors import DatasetError, StorageError
from loaders.sources.shards.locate import UNPACK
from loaders.storage.shard_file import ShardFile

_READ_BYTES = 8 << 20
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_RECORD_BLOCKS = (20, 40, 80, 126, *(1 << power for power in range(13)))  # tar pads an archive to a multiple of one


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    is_plain: bool  # not a link, a device or a sparse file


class TarWalk:
    def __init__(self, shard: ShardFile) -> None:
        self._shard = shard
        self._members: dict[str, Member] = {}
        self.blanks: list[tuple[int, int]] = []  # stretches of zeros that are no archive's padding
        self._file: Any = io.BufferedReader(shard.open(), _READ_BYTES if shard.remote else 1 << 18)
        self.broken_at: int | None = None  # where it stops making sense, if it has no proper end
        self.cut_member: str | None = None

    def read(self, member: Member) -> bytes:
        self._file.seek(member.offset)
        data: bytes = self._file.read(member.size)
        return data

    def __iter__(self) -> Iterator[Member]:
        """Goes on past an end marker, since tars are sometimes joined with cat."""
        if self._file.read(6).startswith(_COMPRESSION_MARKS):
            raise DatasetError(f"{self._shard.label} {UNPACK}")
        at: int | None = 0
        while at is not None:
            start = self._file.seek(at)
            try:
                with tarfile.TarFile(fileobj=self._file, encoding="utf-8") as archive:
                    for info in iter(archive.next, None):
                        name = info.name[2:] if info.name.startswith("./") else info.name
                        is_plain = info.isreg() and not info.issparse()
                        if is_plain and not 0 <= info.size <= self._shard.size - info.offset_data:
                            self.broken_at, self.cut_member = info.offset, name
                            return
                        if archive.offset <= at:  # a negative size would lead round in circles
                            raise tarfile.ReadError
                        at = archive.offset
                        if not info.isdir():
                            yield self._resolved(
                                Member(name.replace("\0", ""), info.offset_data, info.size, is_plain), info
                            )
            except StorageError:
                raise
            except (tarfile.TarError, ValueError, OverflowError, MemoryError, OSError, RecursionError):
                self.broken_at = min(at, self._shard.size)
                return
            end, at = at, self._after_end_marker(at)
            stop = self._shard.size if at is None else at
            if self.broken_at is None and not _is_padding(stop - end, stop - start):
                self.blanks.append((end, stop))

    def _resolved(self, member: Member, info: tarfile.TarInfo) -> Member:
        """tar stores a file's second name as a link to its first."""
        if info.islnk() or info.issym():
            target = posixpath.normpath(posixpath.join(posixpath.dirname(member.name) * info.issym(), info.linkname))
            member = self._members.get(target, member)._replace(name=member.name)
        self._members[member.name] = member
        return member

    def _after_end_marker(self, at: int) -> int | None:
        self._file.seek(at)
        if self._file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            self.broken_at = min(at, self._shard.size)
            return None
        while block := self._file.read(tarfile.BLOCKSIZE):
            if any(block):
                position: int = self._file.tell()
                return position - len(block)
        return None


def _is_padding(zeros: int, archive_bytes: int) -> bool:
    records = (blocks * tarfile.BLOCKSIZE for blocks in _RECORD_BLOCKS)
    return any(not archive_bytes % record and zeros < record + 3 * tarfile.BLOCKSIZE for record in records)
