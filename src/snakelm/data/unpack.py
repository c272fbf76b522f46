"""From archives and compressed files to the plain files of a corpus."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any

from snakelm.console import warn
from snakelm.data import limits
from snakelm.data.compression import Advance, compression_of, damaged, head, open_content
from snakelm.data.markers import CorpusFile, total_bytes
from snakelm.data.parts import join_parts
from snakelm.data.progress import byte_progress
from snakelm.data.sources import is_hidden
from snakelm.errors import UserError
from snakelm.files import atomic_folder

_Members = Iterator[tuple[str, IO[bytes]]]

# What `datasets` and Spark write beside their tables.
_BOOKKEEPING = re.compile(r"(.*[/:])?((dataset_info|dataset_dict|state)\.json|_SUCCESS)")


def archive_kind(file: CorpusFile) -> str | None:
    start = head(file, 512)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if start[257:265] in (b"ustar\x0000", b"ustar  \0") else None


def unpack(
    files: Sequence[CorpusFile], members: str | None, folder: Path, archives_only: bool = False
) -> list[CorpusFile]:
    """The corpus in `files`, in their order and by name within an archive.

    What needs unpacking goes to `folder`, which appears whole or not at all. Plain files stay
    where they are, and so do compressed ones with `archives_only`.
    """
    files = join_parts(files)
    kinds = [archive_kind(file) for file in files]
    if members and not any(kinds):
        raise UserError(
            f"data.members picks files out of a zip or tar archive, and {files[0].name} is "
            "neither. Remove it; a glob in data.source picks files on the disk."
        )
    selection, corpus = _Selection(members), []
    with (
        atomic_folder(folder) as scratch,
        byte_progress("Unpacking", total_bytes(files)) as advance,
    ):
        output = _Output(scratch, folder)
        for file, kind in zip(files, kinds, strict=True):
            output.begin(file)
            if kind:
                corpus += _unpack_archive(file, kind, selection, output, advance)
            elif compression_of(file) and not archives_only:
                with open_content(file, advance) as content:
                    corpus.append(output.add(file.name, content))
            else:
                corpus.append(file)
                advance(total_bytes([file]))
        if any(kinds) and not selection.matched:
            raise selection.nothing_in(next(f for f, k in zip(files, kinds, strict=True) if k))
    if any(file.name.endswith((".arrow", ".parquet")) for file in corpus):
        return [file for file in corpus if not _BOOKKEEPING.fullmatch(file.name)]
    return corpus


def _unpack_archive(
    archive: CorpusFile,
    kind: str,
    selection: "_Selection",
    output: "_Output",
    advance: Advance,
    depth: int = 1,
) -> list[CorpusFile]:
    """Its members as plain files. All of an archive within it is taken."""
    if depth > limits.ARCHIVE_DEPTH:
        raise UserError(
            f"{archive.name}: archives may lie {limits.ARCHIVE_DEPTH} deep at most. Unpack the "
            "outer ones yourself."
        )
    found, corpus = output.add_members(archive, _READERS[kind](archive, selection, advance)), []
    for member in sorted(found, key=lambda member: member.name):
        packed = output.in_scratch(member)
        inner = archive_kind(packed)
        # A .docx or .epub file is a zip too, and its parts must not pass for text.
        if inner == "tar" or (inner and member.name.lower().endswith(".zip")):
            corpus += _unpack_archive(
                packed, inner, _Selection(None), output, lambda _: None, depth + 1
            )
        elif compression_of(packed):
            with open_content(packed) as content:
                corpus.append(output.add(member.name, content))
        else:
            corpus.append(member)
            continue
        packed.path.unlink()
    return corpus


def extract(archives: Sequence[CorpusFile], folder: Path) -> list[CorpusFile]:
    """All files of `archives`, under their names in `folder`, which appears whole or not at all."""
    archives, selection, found = join_parts(archives), _Selection(None), []
    with (
        atomic_folder(folder) as scratch,
        byte_progress("Unpacking", total_bytes(archives)) as advance,
    ):
        for archive in archives:
            members = _READERS[archive_kind(archive) or "tar"](archive, selection, advance)
            output = _NamedOutput(scratch, folder)
            output.begin(archive)
            found += output.add_members(archive, members)
        if not found:
            raise UserError(f"{archives[0].name} holds no files. Check that it is the right one.")
    return found


class _Selection:
    """The members to take, and some that were passed over, for when none is taken."""

    def __init__(self, pattern: str | None) -> None:
        self._pattern = pattern
        self._passed_over: list[str] = []
        self.matched = False

    def takes(self, archive: CorpusFile, name: str, is_regular: bool) -> bool:
        name = name.removeprefix("./")
        pattern = (self._pattern or "*").removeprefix("./")
        if not fnmatchcase(name, pattern) or (is_hidden(name) and not is_hidden(pattern)):
            self._passed_over = [*self._passed_over, name][:5]
            return False
        if not is_regular:
            warn(f"{archive.name}: {name} is a link or a special file, and is left out")
        self.matched |= is_regular
        return is_regular

    def nothing_in(self, archive: CorpusFile) -> UserError:
        if self._pattern and self._passed_over:
            return UserError(
                f"data.members: {self._pattern} matches no file in {archive.name}. "
                f"Give a glob for names such as {', '.join(self._passed_over)}."
            )
        return UserError(f"{archive.name} holds no files of text. Check that it is the right one.")


class _Output:
    """Files numbered as they come. No name from an archive decides where one is written."""

    def __init__(self, scratch: Path, folder: Path) -> None:
        self._scratch, self._folder, self._count = scratch, folder, 0
        self._origin, self._packed_bytes, self._written_bytes = "", 0, 0

    def begin(self, origin: CorpusFile) -> None:
        """All that is added from now on came out of `origin`, through however many layers."""
        self._origin, self._packed_bytes = origin.name, total_bytes([origin])
        self._written_bytes = 0

    def in_scratch(self, file: CorpusFile) -> CorpusFile:
        return replace(file, path=self._scratch / file.path.relative_to(self._folder))

    def add(self, name: str, content: IO[bytes], member: str = "") -> CorpusFile:
        place = self._place(name, member)
        (self._scratch / place).parent.mkdir(parents=True, exist_ok=True)
        with (self._scratch / place).open("wb") as target:
            while block := content.read(1 << 20):
                self._written_bytes += target.write(block)
                limits.check_expansion(self._origin, self._packed_bytes, self._written_bytes)
        return CorpusFile(self._folder / place, name)

    def _place(self, name: str, member: str) -> str:
        self._count += 1
        readable = re.sub(r"[^A-Za-z0-9._-]", "_", PurePosixPath(name).name)[-100:]
        readable = re.sub(r"\.(xz|gz|bz2|zst)$", "", readable)
        return f"{self._count:06}-{readable}"

    def add_members(self, archive: CorpusFile, members: _Members) -> list[CorpusFile]:
        found, place = [], "at its start"
        try:
            for name, content in members:
                place = f"in or after {name}"
                found.append(self.add(f"{archive.name}:{name.removeprefix('./')}", content, name))
        except (
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            NotImplementedError,  # how zipfile takes a damaged version number
            UnicodeDecodeError,
        ) as error:
            raise damaged(archive.name, f"{str(error) or 'the data ends'}, {place}") from None
        return found


class _NamedOutput(_Output):
    """Files under the archive's names. No link is ever made, so only a name could lead outside."""

    def _place(self, name: str, member: str) -> str:
        if member.startswith("/") or ".." in PurePosixPath(member).parts:
            raise UserError(f"{name} would lie outside the archive's folder. Nothing was unpacked.")
        return member


def _zip_members(file: CorpusFile, selection: _Selection, advance: Advance) -> _Members:
    if not zipfile.is_zipfile(file.path):
        raise damaged(file.name, "the list of members at the end of a zip file is missing")
    with zipfile.ZipFile(file.path) as archive:
        for member in archive.infolist():
            is_link = member.external_attr >> 28 == 0o12
            if not member.is_dir() and selection.takes(file, member.filename, not is_link):
                limits.check_expansion(file.name, total_bytes([file]), member.file_size)
                if member.header_offset < 0:
                    raise zipfile.BadZipFile("a member starts before the file")
                try:
                    content = archive.open(member)
                except RuntimeError:
                    raise UserError(
                        f"{file.name}: {member.filename} is encrypted, or packed by an unusual "
                        "method. Unpack the archive yourself, and give its folder as the source."
                    ) from None
                with content:
                    yield member.filename, content
            advance(member.compress_size)


def _tar_members(file: CorpusFile, selection: _Selection, advance: Advance) -> _Members:
    with (
        open_content(file, advance) as content,
        # Reading past the end mark finds joined archives, and reaches the compression's checksum.
        tarfile.open(fileobj=content, mode="r|", ignore_zeros=True, tarinfo=_TarHeader) as archive,
    ):
        for member in archive:
            if member.isdir() or not selection.takes(file, member.name, member.isreg()):
                continue
            limits.check_expansion(file.name, total_bytes([file]), member.size)
            if stream := archive.extractfile(member):
                yield member.name, stream


_READERS = {"zip": _zip_members, "tar": _tar_members}


class _TarHeader(tarfile.TarInfo):
    """tarfile takes a cut-off or damaged header for the end. Only the end mark is that."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> "_TarHeader":
        try:
            header = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.at_end_mark = True
            raise
        except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
            if getattr(archive, "at_end_mark", False):
                raise
            raise tarfile.ReadError("the end mark is missing") from None
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None
        archive.at_end_mark = False
        return header
