"""Whether what runs are going to write fits the free disk and the site's quota."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import RunConfig
from snakelm.config.paths import RESULTS, run_folder
from snakelm.config.site import SITE_FILE, SiteConfig
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.plan.disk import bytes_in, disk_use
from snakelm.plan.text import gigabytes
from snakelm.train.begun import store_of

_Due = tuple[RunConfig, Collection[str]]  # a run, and its steps that are yet to start

# What was deleted takes no room again, unless one of these steps is due.
_WRITERS = {
    "checkpoints": {"pretrain"},
    "exported model": {"pretrain", "convert"},
    "downloaded weights": {"download_weights"},
    "unpacked weights": {"decompress_weights"},
    "downloaded corpus": {"download"},
    "unpacked corpus": {"decompress"},
    "token files": {"preprocess"},
}


class _Write(NamedTuple):
    size: int
    what: str
    place: Path  # the nearest folder that exists


def find_shortages(runs: Mapping[str, _Due], store: DataStore, site: SiteConfig) -> Iterator[str]:
    """For all of `runs` together, since they write at the same time."""
    writes = _coming_writes(runs, store)
    disks: dict[int, list[_Write]] = {}
    for write in writes:
        disks.setdefault(write.place.stat().st_dev, []).append(write)
    for together in disks.values():
        free = shutil.disk_usage(place := together[0].place).free
        limit = f"the disk of {place} has {gigabytes(free)} free"
        yield from _shortage(
            together, free, limit, f"set `folders` in {SITE_FILE} to a larger disk"
        )
    if site.quota_gb and writes:
        left = int(1e9 * site.quota_gb) - bytes_in(RESULTS, store.root)
        limit = f"quota_gb ({site.quota_gb:g}) in {SITE_FILE} leaves {gigabytes(max(left, 0))}"
        yield from _shortage(writes, left, limit, "raise the quota")


def _coming_writes(runs: Mapping[str, _Due], store: DataStore) -> list[_Write]:
    writes = {}
    for name, (run, steps) in runs.items():
        with suppress(UserError):  # its size waits for a download, as its plan has said
            folder = run_folder(name)
            own = store_of(run, folder, store)
            for item in disk_use(run, architecture_of_run(run, own), folder, own).items:
                if _WRITERS[item.name].isdisjoint(steps):
                    continue
                size, place = item.peak_bytes - item.present_bytes, Path(item.folder).absolute()
                place = next(path for path in (place, *place.parents) if path.exists())
                # Runs that share a corpus list the same item, which is written once.
                writes[item.folder, item.name, size] = _Write(size, f"{name}'s {item.name}", place)
    return sorted((write for write in writes.values() if write.size), reverse=True)


def _shortage(writes: list[_Write], room: int, limit: str, remedy: str) -> Iterator[str]:
    if (needed := sum(write.size for write in writes)) > room:
        parts = ", ".join(f"{gigabytes(write.size)} for {write.what}" for write in writes)
        saves = any(write.what.endswith("checkpoints") for write in writes)
        fewer = " A train.keep_checkpoints above 2 can be lowered too." * saves
        yield (
            f"{gigabytes(needed)} more would be written, but {limit}. That is {parts}.\n"
            f"It would fit with {gigabytes(needed - room)} more room: delete something, or "
            f"{remedy}.{fewer}"
        )
