"""`meta` as an accelerator: tensors without values, held to the rules that a CPU does not have.

Host tensors stay real. Whatever the host reads from the device is `StrictDevice.reads_as`.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from accelerator import shapes
from accelerator.recorder import Recorder, place
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the back end
from torch.utils._device import _device_constructors

from snakelm.parallel.mesh import Mesh

DEVICE = torch.device("meta")
aten = torch.ops.aten
_READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_HOST_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_}


class BrokenRule(AssertionError):
    def __init__(self, what):
        super().__init__(f"{what}, at {place()}")


class _IndexingByLists(TorchFunctionMode):
    """A list is copied to the device before any operator sees it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(isinstance(part, list | range | np.ndarray) for part in index):
                raise BrokenRule("the host waits inside a step, for a copy of indices")
        return func(*args, **kwargs or {})


class StrictDevice(Recorder):
    def __init__(self):
        super().__init__()
        self.reads_as = 1
        self._in_step = False

    @contextmanager
    def in_step(self):
        """The host must not wait for the device."""
        self._in_step = True
        try:
            with _IndexingByLists():
                yield
        finally:
            self._in_step = False

    def host_waits(self, cause):
        if self._in_step:
            raise BrokenRule(f"the host waits inside a step, for {cause}")

    def check(self, tensors):
        if not all(tensor.is_meta for tensor in tensors):
            raise BrokenRule("a collective's tensor is off the device")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise BrokenRule("a collective's tensor is not contiguous")

    def compute(self, func, args, kwargs):
        kind, leaves = func.overloadpacket, shapes.leaves([*args, *kwargs.values()])
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        on_host = [tensor for tensor in tensors if not tensor.is_meta]
        if kind in (aten._to_copy, aten.to, aten.copy_):
            return self._copy(func, args, kwargs)
        if len(on_host) == len(tensors):
            return func(*args, **kwargs)
        if kind in _READS and not on_host:
            self.host_waits("a value")
            return torch.tensor(self.reads_as).to(args[0].dtype).item()
        if kind in _INDEXING and args[0].is_meta:
            indices = [index for index in args[1] if index is not None and not index.is_meta]
            if indices:
                self.host_waits("a copy of indices")
            on_host = [tensor for tensor in args[2:3] if not tensor.is_meta and tensor.dim()]
        elif torch.Tag.pointwise in func.tags or kind in _TAKE_HOST_SCALARS:
            written = kwargs.get("out", args[0]) if func._schema.is_mutable else None
            on_host = [tensor for tensor in on_host if tensor.dim() or tensor is written]
        if on_host:
            raise BrokenRule(f"{func} mixes devices")
        return shapes.call(func, args, kwargs)

    def _copy(self, func, args, kwargs):
        if func.overloadpacket is aten.copy_:
            source, target, is_async = args[1], args[0].device, any(args[2:])
        else:
            devices = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device)]
            source, target = args[0], devices[0] if devices else args[0].device
            is_async = kwargs.get("non_blocking") or any(each is True for each in args[1:][:3])
        if source.is_meta != (target.type == "meta") and (source.is_meta or not is_async):
            self.host_waits("a copy")
        if source.is_meta and target.type == "cpu":
            values = torch.full(source.shape, self.reads_as, dtype=source.dtype)
            args = [values if each is source else each for each in args]
        return func(*args, **kwargs)

    def made_from_host_values(self, make, values, *args, **kwargs):
        """On `meta`, `torch.tensor` skips the copy that an accelerator needs."""
        made = make(values, *args, **kwargs)
        if made.is_meta and not getattr(values, "is_meta", False):
            self.host_waits("a copy")
        return made


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


_MODULE = SimpleNamespace(**vars(torch.cpu))
_MODULE.Stream, _MODULE.current_stream, _MODULE.current_device = _Stream, _Stream, lambda: None


@contextmanager
def strict_rank(layout, rank):
    """That rank's mesh and device, in this process and without the other ranks."""
    device, store, generator = StrictDevice(), dist.HashStore(), torch.Generator
    # `with torch.device(...)` lists these once. With stand-ins, it would fail in later tests.
    _device_constructors()
    with ExitStack() as stack:
        for owner, name, stand_in in (
            (torch, "meta", _MODULE),  # as `torch.cuda`, for FSDP2
            (torch, "Generator", lambda device=None: generator()),
            (torch, "tensor", partial(device.made_from_host_values, torch.tensor)),
            (torch, "as_tensor", partial(device.made_from_host_values, torch.as_tensor)),
            (torch.random, "fork_rng", lambda **_: nullcontext()),  # 2.12 would ask CUDA
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
            (FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
        ):
            stack.enter_context(patch.object(owner, name, stand_in, create=True))
        dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=store)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(device.recording())
        yield Mesh(layout, DEVICE, store), device
