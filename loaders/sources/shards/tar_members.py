"""Walks a tar file once, from start to end."""

from __future__ import annotations

import io
import posixpath
import tarfile
from typing import Iterator, NamedTuple

from loaders.errors import DatasetError, StorageError
from loaders.sources.shards.locate import UNPACK
from loaders.storage.shard_file import ShardFile

_LOCAL_BUFFER_BYTES = 1 << 18
_REMOTE_BUFFER_BYTES = 8 << 20
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_RECORD_BLOCKS = (20, 40, 80, 126, *(1 << power for power in range(13)))  # tar pads an archive to a multiple of one
_DAMAGE = (tarfile.TarError, ValueError, OverflowError, MemoryError, OSError, RecursionError)


class Member(NamedTuple):
    name: str
    offset: int  # of its content
    size: int
    is_plain: bool  # not a link, a device or a sparse file


class TarWalk:
    """Iterates over a tar's members, apart from folders. Afterwards, it tells what was wrong with the tar."""

    def __init__(self, shard: ShardFile, buffer_bytes: int = 0) -> None:
        self.blanks: list[tuple[int, int]] = []  # where zeros start and stop that are no archive's padding
        self.broken_at: int | None = None  # where it stops making sense, if it has no proper end
        self.cut_member: str | None = None  # the one within which it ends
        self._shard = shard
        usual_bytes = _REMOTE_BUFFER_BYTES if shard.remote else _LOCAL_BUFFER_BYTES
        self._file = io.BufferedReader(shard.open(), buffer_bytes or usual_bytes)
        self._members: dict[str, Member] = {}  # so far, by name
        self._next_header = 0  # its offset

    def read(self, member: Member) -> bytes:
        self._file.seek(member.offset)
        return self._file.read(member.size)

    def __iter__(self) -> Iterator[Member]:
        """Yields the members. It goes on past an end marker, since tars are sometimes joined with cat."""
        if self._file.read(6).startswith(_COMPRESSION_MARKS):
            raise DatasetError(f"{self._shard.label} {UNPACK}")
        while True:
            start = self._next_header
            try:
                yield from self._members_of_archive()
                end = self._next_header
                stop = self._skip_end_marker()
            except StorageError:
                raise
            except _DAMAGE:
                self.broken_at = min(self._next_header, self._shard.size)
                return
            if not _is_padding(zeros=stop - end, archive_bytes=stop - start):
                self.blanks.append((end, stop))
            if stop >= self._shard.size:
                return
            self._next_header = stop

    def _members_of_archive(self) -> Iterator[Member]:
        """Yields the members from the next header to the end of its archive."""
        self._file.seek(self._next_header)
        with tarfile.TarFile(fileobj=self._file, encoding="utf-8") as archive:
            for info in iter(archive.next, None):
                name = info.name[2:] if info.name.startswith("./") else info.name
                is_plain = info.isreg() and not info.issparse()
                if is_plain and not 0 <= info.size <= self._shard.size - info.offset_data:
                    self._next_header = info.offset
                    self.cut_member = name
                    raise tarfile.ReadError
                if archive.offset <= self._next_header:  # A negative size would lead round in circles.
                    raise tarfile.ReadError
                self._next_header = archive.offset
                if not info.isdir():
                    member = Member(name.replace("\0", ""), info.offset_data, info.size, is_plain)
                    self._members[member.name] = self._resolved(member, info)
                    yield self._members[member.name]

    def _resolved(self, member: Member, info: tarfile.TarInfo) -> Member:
        """Returns a member, with the content of the earlier one that it links to. tar stores a second name so."""
        if info.issym():
            target = posixpath.join(posixpath.dirname(member.name), info.linkname)
        elif info.islnk():
            target = info.linkname
        else:
            return member
        return self._members.get(posixpath.normpath(target), member)._replace(name=member.name)

    def _skip_end_marker(self) -> int:
        """Returns where the zeros after an archive's last member stop. Raises ReadError if there are none."""
        self._file.seek(self._next_header)
        if self._file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError
        while block := self._file.read(tarfile.BLOCKSIZE):
            if any(block):
                return self._file.tell() - len(block)
        return self._shard.size


def _is_padding(zeros: int, archive_bytes: int) -> bool:
    """Whether so many zeros at the end of an archive are its end marker, and the padding to a whole record."""
    record_sizes = (blocks * tarfile.BLOCKSIZE for blocks in _RECORD_BLOCKS)
    return any(archive_bytes % size == 0 and zeros < size + 3 * tarfile.BLOCKSIZE for size in record_sizes)
