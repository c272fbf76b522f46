"""Finding the newest sound checkpoint, with all ranks sharing the reading."""

from snakelm.checkpoint.history import remove_leftovers, set_aside
from snakelm.checkpoint.manifest import find_damage, list_checkpoints
from snakelm.checkpoint.native import NativeCheckpoint
from snakelm.config import RunFolder
from snakelm.errors import UserError
from snakelm.parallel.mesh import Mesh
from snakelm.tracking.records import NewerFormat


def find_checkpoint(folder: RunFolder, mesh: Mesh) -> tuple[NativeCheckpoint | None, list[str]]:
    """The checkpoint to go on from, if any, and on rank 0 a notice for each one passed over."""
    found, damaged = None, {}
    for path in reversed(list_checkpoints(folder.checkpoints).values()):
        try:
            checkpoint = NativeCheckpoint(path)
            files = list(checkpoint.manifest.files.items())
        except NewerFormat:
            raise
        except UserError:
            damaged[path] = f"the manifest of {path} cannot be read"
            continue
        own = range(mesh.rank, len(files), mesh.layout.ranks)
        first_bad = next((i for i in own if find_damage(path, [files[i]])), len(files))
        first_bad = int(min(mesh.gather(first_bad)))
        if first_bad == len(files):
            found = checkpoint
            break
        damaged[path] = find_damage(path, [files[first_bad]]) or f"{path} differs between nodes"

    if damaged and not found:
        raise UserError(
            f"no checkpoint is sound: {'; '.join(damaged.values())}. Restore one, or move "
            f"{folder.checkpoints} away to start again."
        )
    mesh.barrier()  # every rank has seen the same folder
    if mesh.rank > 0:
        return found, []
    remove_leftovers(folder.checkpoints)
    return found, [
        f"{damage}. Falling back to an earlier checkpoint; this one is now "
        f"{set_aside(path, 'damaged').name}."
        for path, damage in damaged.items()
    ]
