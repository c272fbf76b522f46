"""Writing a folder that transformers' `from_pretrained` loads."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from snakelm.checkpoint.formats.huggingface.config import write_config, write_json
from snakelm.checkpoint.formats.huggingface.families import FAMILIES
from snakelm.checkpoint.formats.huggingface.files import INDEX_SUFFIX, SAFETENSORS
from snakelm.checkpoint.shards import in_shards
from snakelm.data.tokenizer import AnyTokenizer
from snakelm.models.weights import WeightSource


def write_huggingface(
    source: WeightSource, tokenizer: AnyTokenizer | None, folder: Path, shard_bytes: int
) -> None:
    contents: dict[Path, list[str]] = {}
    total_bytes = 0
    for number, shard in enumerate(in_shards(_their_tensors(source), shard_bytes)):
        path = folder / str(number)  # a shard's name holds the count, which is not known yet
        _save(shard, path)
        contents[path] = list(shard)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        dtype = str(next(iter(shard.values())).dtype).removeprefix("torch.")

    if len(contents) == 1:
        path.rename(folder / SAFETENSORS)
    else:
        places: dict[str, str] = {}
        for number, (path, names) in enumerate(contents.items(), 1):
            file = f"model-{number:05d}-of-{len(contents):05d}.safetensors"
            path.rename(folder / file)
            places |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": total_bytes}, "weight_map": places}
        write_json(folder / (SAFETENSORS + INDEX_SUFFIX), index)

    write_config(folder, source.architecture.config, dtype, tokenizer.end_id if tokenizer else None)
    if tokenizer:
        tokenizer.save(folder)


def _their_tensors(source: WeightSource) -> Iterator[tuple[str, Tensor]]:
    family = FAMILIES[source.architecture.config.family]
    for name, weight in source.architecture.weights.items():
        values = source.read(name, weight.whole)[: weight.real_rows]
        if fused := weight.fused:  # rows [group, segment, row] -> [segment, group, row]
            values = values.unflatten(0, (fused.groups, fused.segments, -1))
            values = values.transpose(0, 1).flatten(0, 2)
        theirs, transposed = family.place_of(name)
        yield family.prefix + theirs, (values.T if transposed else values).contiguous()


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
