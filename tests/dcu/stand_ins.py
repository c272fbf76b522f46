"""Stand-ins for Hygon's cards, as their PyTorch presents them. The CPU does the arithmetic.

`torch.cuda` answers for the card, and tensors that are sent to it say that they are there.
"""

import importlib.util
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cuda", 0)
_MATMULS = {"linear", "matmul", "__matmul__", "mm", "addmm", "baddbmm_"}
_SDPA, _GENERATOR = F.scaled_dot_product_attention, torch.Generator


@dataclass(frozen=True)
class Dcu:
    name: str
    architecture: str
    mebibytes: int
    has_flash_attn: bool = True  # the package, which has no kernels for the older cards

    @property
    def is_older(self):
        return self.architecture in ("gfx906", "gfx926")


CARDS = [  # each with its entry in the device table
    (Z100 := Dcu("Device 66a1", "gfx906", 16368), "Z100"),
    (Dcu("Z100SM", "gfx906", 16368), "Z100"),
    (Dcu("Z200SM_71", "gfx906", 16368), "Z100"),
    (Dcu("ZIFANG", "gfx906", 16368), "Z100"),
    (Dcu("Z100L", "gfx906", 32752), "Z100L"),
    (Dcu("Device 66a1", "gfx906", 32752), "Z100L"),
    (Dcu("K100", "gfx926", 65520), "K100"),
    (K100_AI := Dcu("K100_AI", "gfx928", 65520), "K100_AI"),
    (BW1000 := Dcu("BW", "gfx936", 65520), "BW1000"),
    (Dcu("BW200, UBB BW1000", "gfx936", 65520), "BW1000"),
    (Dcu("BW1100", "gfx938", 147440), "BW1100"),
    (Dcu("BW", "gfx938", 147440), "BW1100"),
]


class OnCard(torch.Tensor):
    device, is_cpu, is_cuda = DEVICE, False, True


@dataclass
class Runtime:
    """The state of the driver and of PyTorch, and what was asked of them."""

    card: Dcu
    count: int
    matmul_dtypes: set = field(default_factory=set)
    attention_kernels: list = field(default_factory=list)
    compilations: int = 0
    captures: int = 0
    stream: object = field(default_factory=lambda: Mock(device=DEVICE))
    generator_is_capturing: bool = False
    capturing_pools: set = field(default_factory=set)

    def visible(self):
        """The masks apply in turn, and one ends at the first number that is out of range."""
        devices, env = list(range(self.count)), os.environ
        inner = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))
        for mask in filter(None, (env.get("ROCR_VISIBLE_DEVICES"), inner)):
            numbers = [*map(int, mask.split(",")), len(devices)]
            end = next(i for i, number in enumerate(numbers) if number >= len(devices))
            devices = [devices[number] for number in numbers[:end]]
        return devices

    def properties(self, index):
        assert isinstance(index, int), "with a string, this has been seen to hang"
        return SimpleNamespace(
            name=self.card.name,
            gcnArchName=f"{self.card.architecture}:sramecc+:xnack-",
            total_memory=self.card.mebibytes << 20,
            major=9,
            minor=0,
        )

    def attend(self, query, key, value, attn_mask=None, *rest, **options):
        """There is flash attention, which takes no mask, and the math back end."""
        if isinstance(query, OnCard):
            is_flash = attn_mask is None and query.element_size() == 2
            is_flash &= torch.backends.cuda.flash_sdp_enabled()
            if is_flash and (self.card.is_older or not self.card.has_flash_attn):
                raise RuntimeError("No matching libraries found for flash_attn_2_cuda*.so")
            if not (is_flash or torch.backends.cuda.math_sdp_enabled()):
                raise RuntimeError("No available kernel. Aborting execution.")
            self.attention_kernels.append("flash" if is_flash else "math")
        with sdpa_kernel(SDPBackend.MATH):
            return _SDPA(query, key, value, attn_mask, *rest, **options)

    def compile(self, function, **options):
        self.compilations += 1
        if self.card.is_older:
            raise RuntimeError(f"unsupported target: '{self.card.architecture}'")
        return function

    def begin_capture(self, pool=None, **options):
        self.captures += 1
        self.generator_is_capturing = True
        self.capturing_pools.add(pool)

    def end_capture(self):
        """As in PyTorch 2.10, the error comes before anything is undone."""
        raise RuntimeError("HIP error: operation failed due to a previous error during capture")

    def generator(self):
        """The default one. Only another state ends its capture."""
        return SimpleNamespace(
            clone_state=lambda: SimpleNamespace(is_capturing=False),
            graphsafe_set_state=lambda state: setattr(
                self, "generator_is_capturing", state.is_capturing
            ),
        )


class _Placing(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        target = torch.device("cpu") if name == "cpu" else None
        if name == "to" and args[1:] and isinstance(args[1], torch.Tensor):
            args = args[0], args[1].device, args[1].dtype
        if name == "to" and args[1:] and isinstance(args[1], torch.device):
            target, args = args[1], (args[0], "cpu", *args[2:])
        elif kwargs.get("device") is not None:
            target, kwargs["device"] = torch.device(kwargs["device"]), "cpu"
        if name in _MATMULS and isinstance(args[0], OnCard):
            self.runtime.matmul_dtypes.add(args[0].dtype)
        if name == "randn" and target == DEVICE and self.runtime.generator_is_capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        result = function(*args, **kwargs)
        if target is None or target.type == "meta":
            return result
        return result.as_subclass(OnCard if target.type == "cuda" else torch.Tensor)


@contextmanager
def plugged_in(card, count=4):
    """Yields the `Runtime`. Every capture of a graph fails."""
    runtime, find_spec, version = Runtime(card, count), importlib.util.find_spec, metadata.version
    packages = {"triton": Mock(), "flash_attn": Mock() if card.has_flash_attn else None}
    graph = SimpleNamespace(capture_begin=runtime.begin_capture, capture_end=runtime.end_capture)
    cuda = {
        "device_count": lambda: len(runtime.visible()),
        "get_device_properties": runtime.properties,
        "get_device_name": lambda index: card.name,
        "get_device_capability": lambda index: (9, 0),
        "is_bf16_supported": lambda: True,  # also where it is emulated
        "mem_get_info": lambda index: (card.mebibytes - 200 << 20, card.mebibytes << 20),
        "current_device": lambda: 0,
        "default_generators": [runtime.generator()],
        "Stream": lambda device=None: Mock(device=DEVICE),
        "current_stream": lambda device=None: runtime.stream,
        "set_stream": lambda stream: setattr(runtime, "stream", stream),
        "CUDAGraph": lambda: graph,
        "graph_pool_handle": object,
        "_get_device_index": lambda *arguments: 0,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *arguments: None),
    }
    others = {
        "torch.version.hip": "6.3.26113",
        "torch.compile": runtime.compile,
        "torch.Generator": lambda device="cpu": _GENERATOR(),
        "torch.nn.functional.scaled_dot_product_attention": runtime.attend,
        "torch.nn.functional.grouped_mm": Mock(side_effect=RuntimeError("not on this device")),
        "torch._C._host_emptyCache": lambda: None,
        "torch._C._cuda_endAllocateToPool": lambda _, pool: runtime.capturing_pools.remove(pool),
        "torch.cuda.graph.default_capture_stream": None,
        "importlib.util.find_spec": lambda name, *rest: (
            packages[name] if name in packages else find_spec(name, *rest)
        ),
        "importlib.metadata.version": lambda name: (
            "2.11.0+das.opt1.dtk2604" if name == "torch" else version(name)
        ),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        for target, replacement in others.items():
            stack.enter_context(patch(target, replacement, create=True))
        stack.enter_context(_Placing(runtime))
        yield runtime
