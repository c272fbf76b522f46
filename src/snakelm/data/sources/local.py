"""The files that a path, folder or glob names. The Snakefile imports this."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from snakelm.core.console import some_of
from snakelm.core.errors import MissingInput, UserError

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval)(?![a-z])", re.IGNORECASE
)
_NUMBERING = re.compile(r"[-_.]?[0-9a-f]{16}|[-_.]?\d+(-of-\d+)?")


def local_files(source: str, follow_links: bool = True) -> list[Path]:
    """Sorted. Hidden files count only if named, and a folder that is reached twice is read once.

    Without `follow_links`, links to folders within a folder are passed over.
    """
    return _files_among(_entries(source, follow_links), follow_links)


def _files_among(entries: Iterable[Path], follow_links: bool = True) -> list[Path]:
    files = {path for path in entries if path.is_file()}
    if follow_links:
        real = cache(os.path.realpath)
        most_direct_last = sorted(
            files,
            key=lambda p: (real(p.parent) != os.path.abspath(p.parent), len(p.parts), str(p)),  # noqa: PTH100
            reverse=True,
        )
        files = set({(real(path.parent), path.name): path for path in most_direct_last}.values())
    return sorted(files, key=str)


def require_local_files(source: str, key: str) -> list[Path]:
    """As `local_files`, but finding none is a mistake in the setting `key`, as is losing some."""
    around = (
        Path(source).expanduser().resolve().parents if Path(source).expanduser().is_dir() else ()
    )
    entries = list(_entries(source))
    for path in (*entries, *_steps_of_glob(source)):
        if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (Path's may raise)
            raise MissingInput(
                f"{key}: {path} is a link to {path.readlink()}, which is not there. Restore or "
                "mount that, or remove the link."
            )
        if path.is_symlink() and path.resolve() in around:
            raise UserError(f"{key}: {path} is a link to a folder around {source}. Remove it.")
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise UserError(
                f"{key}: you may not read the folder {path}. Ask for access, or move it."
            )
    if files := _files_among(entries):
        return files
    raise MissingInput(
        f"{key}: no file matches {source}. Check the path{relative_to_hint(source)}."
    )


def corpus_paths(source: str, key: str) -> list[Path]:
    """The files of a local source. A glob says which are meant, but a whole folder does not."""
    paths, folder = require_local_files(source, key), Path(source).expanduser()
    if folder.is_dir():
        takes_all = "" if (folder / "dataset_dict.json").exists() else f". '{folder}/*' takes all"
        refuse_several_splits(
            f"{key}: {source}",
            (path.relative_to(folder).as_posix() for path in paths),
            lambda training: f"Name its files, as in '{folder}/{training}'{takes_all}",
        )
    return paths


def refuse_several_splits(place: str, names: Iterable[str], remedy: Callable[[str], str]) -> None:
    """If two entries of a folder are named alike but for their split, and one is for training.

    A published data set's test files lie beside those for training, and must not be trained on.
    `remedy` is given a glob for the entry for training.
    """
    alike = defaultdict[str, dict[str, re.Match[str]]](dict)
    for name in names:
        for split in _SPLIT.finditer(name):
            rest = re.split("[./]", name[split.end() :])[0]
            pattern = _NUMBERING.sub("", f"{name[: split.start()]}*{rest}".lower())
            alike[pattern].setdefault(split[0].lower(), split)
    for splits in alike.values():
        if len(splits) > 1 and (training := splits.get("train") or splits.get("training")):
            start = glob.escape(training.string[: training.end()])
            names = [split.string for split in splits.values()]
            raise several_splits(place, names, remedy(re.sub(r"\d+(?=[^/]*$)", "*", start) + "*"))


def several_splits(place: str, splits: Sequence[str], remedy: str) -> UserError:
    return UserError(
        f"{place} has several splits: {some_of(splits, 5)}. Which is to be read? {remedy}."
    )


def relative_to_hint(path: str) -> str:
    return "" if Path(path).expanduser().is_absolute() else f", which starts from {Path.cwd()}"


def is_hidden(name: str) -> bool:
    """Whether this is the litter of an editor or a file manager, such as .DS_Store."""
    parts = [part for part in name.split("/") if part not in (".", "..")]
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _entries(source: str, follow_links: bool = True) -> Iterator[Path]:
    """What matches, and all that lies below it."""
    for match in _matches(Path(source).expanduser()):
        yield from _tree(match, follow_links)


def _tree(top: Path, follow_links: bool = True) -> Iterator[Path]:
    """A link back to a folder that it lies in is listed, but not entered."""
    yield top
    for folder, folders, files in os.walk(top, followlinks=follow_links):
        path = Path(folder).absolute()
        above = {os.path.realpath(each) for each in (path, *path.parents) if folders}
        yield from (Path(folder, name) for name in (*folders, *files) if not is_hidden(name))
        folders[:] = [
            name
            for name in folders
            if not is_hidden(name) and os.path.realpath(Path(folder, name)) not in above
        ]


def _matches(pattern: Path, below: Path = Path()) -> Iterator[Path]:
    """glob's own `**` would go round a loop of links, and Path.glob would match hidden files."""
    if os.path.lexists(below / pattern):
        yield below / pattern
    elif "**" in pattern.parts:
        at = pattern.parts.index("**")
        rest = Path(*pattern.parts[at + 1 :])
        for top in _matches(Path(*pattern.parts[:at]), below):
            for path in _tree(top):
                if not rest.parts:
                    yield path
                elif path.is_dir():
                    yield from _matches(rest, path)
    else:
        yield from (below / name for name in glob.iglob(str(pattern), root_dir=below))  # noqa: PTH207


def _steps_of_glob(source: str) -> Iterator[Path]:
    """What may be a folder on the way to a match, as `a` is in `*/*.txt`."""
    if not os.path.lexists(pattern := Path(source).expanduser()):
        for above in pattern.parents:
            if glob.has_magic(above.name):
                yield from _matches(above)
