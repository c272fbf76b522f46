"""The figures as Parquet. Columns follow from the schema, so a null figure keeps its type."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from snakelm.core.files import atomic_file
from snakelm.report.history import ROUTING, History
from snakelm.report.published import PUBLISHED_KEYS
from snakelm.report.schema import METRICS_VERSION, Metrics, Row

STEPS_VERSION = 1
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_STEP_COLUMNS = {
    "step": int,
    "loss": float,
    "val_loss": float,
    "data_seconds": float,
    "compute_seconds": float,
    "warmup": bool,
    "layout": str,
    "global_batch_size": int,
}


def write_metrics(path: Path, rows: Sequence[Row]) -> None:
    """One row a run."""
    kinds = dict(_columns(Metrics, "", rows))
    kinds |= {f"published.{key}": kind for key, kind in PUBLISHED_KEYS.items()}
    _write(path, rows, kinds, METRICS_VERSION)


def write_steps(path: Path, history: History) -> None:
    """One row a step. Step 0 holds a validation from before training."""
    rows: dict[int, Row] = {
        number: {
            "loss": _finite(step.loss),
            "data_seconds": step.data_seconds,
            "compute_seconds": step.compute_seconds,
            "warmup": step.warmup,
            "layout": step.setup.layout,
            "global_batch_size": step.setup.global_batch_size,
        }
        for number, step in history.steps.items()
    }
    for number, loss in history.val_losses.items():
        rows.setdefault(number, {})["val_loss"] = _finite(loss)
    for number, scores in history.scores.items():
        rows.setdefault(number, {}).update(scores)
    kinds = _STEP_COLUMNS | {name: float for scores in history.scores.values() for name in scores}
    for name in ROUTING:
        for number, value in history.routing(name).items():
            rows[number][name], kinds[name] = value, float
    _write(path, [rows[number] | {"step": number} for number in sorted(rows)], kinds, STEPS_VERSION)


def _columns(model: type[BaseModel], prefix: str, rows: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    for key, field in model.model_fields.items():
        name, kind = prefix + key, _required(field.annotation)
        if _is_model(kind):
            yield from _columns(kind, f"{name}.", rows)
        elif get_origin(kind) is dict and get_args(kind)[1] in _SCALARS:
            keys = (column for row in rows for column in row if column.startswith(f"{name}."))
            yield from dict.fromkeys(keys, get_args(kind)[1]).items()
        elif get_origin(kind) is dict and _is_model(get_args(kind)[1]):
            groups = (c.rpartition(".")[0] for row in rows for c in row if c.startswith(f"{name}."))
            for group in dict.fromkeys(groups):
                yield from _columns(get_args(kind)[1], f"{group}.", rows)
        else:
            yield name, kind


def _arrow_type(kind: Any) -> pa.DataType | None:
    """None for what has no fixed shape."""
    kind = _required(kind)
    if get_origin(kind) is Literal:
        return pa.string()
    if get_origin(kind) is list:
        item = _arrow_type(get_args(kind)[0])
        return None if item is None else pa.list_(item)
    if get_origin(kind) is dict and get_args(kind) == (str, int):
        return pa.map_(pa.string(), pa.int64())
    if _is_model(kind):
        fields = {key: _arrow_type(field.annotation) for key, field in kind.model_fields.items()}
        return None if any(each is None for each in fields.values()) else pa.struct(fields)
    return _SCALARS.get(kind)


def _write(path: Path, rows: Sequence[Row], kinds: dict[str, Any], version: int) -> None:
    columns = {}
    for name, kind in kinds.items():
        values, arrow_type = [row.get(name) for row in rows], _arrow_type(kind)
        if arrow_type is None:
            values = [None if value is None else json.dumps(value) for value in values]
            arrow_type = pa.string()
        columns[name] = pa.array(values, arrow_type)
    with atomic_file(path) as scratch:
        pq.write_table(pa.table(columns, metadata={"snakelm.version": str(version)}), scratch)


def _required(kind: Any) -> Any:
    """X, of `X | None`."""
    members = [each for each in get_args(kind) if each is not NoneType]
    return members[0] if get_origin(kind) in (Union, UnionType) and len(members) == 1 else kind


def _is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
