"""What one stage allocates and frees in a micro-batch's passes, as autograd and FSDP2 do it."""

from collections.abc import Sequence
from itertools import groupby

from snakelm.config import RunConfig
from snakelm.models import Architecture
from snakelm.models.costs import Footprint, Operation
from snakelm.plan.holdings import Group, HeldStack, Holding
from snakelm.plan.ledger import Ledger


class StagePasses:
    """Master weights, gradients and their reduction are in fp32, whatever the working precision."""

    def __init__(
        self, run: RunConfig, architecture: Architecture, holding: Holding, sizes: Footprint
    ) -> None:
        layout, self._recompute = run.parallel, run.train.recompute
        self._holding, spec = holding, architecture.spec
        self._itemsize = sizes.itemsize
        self._has_fsdp = layout.shards("tokens") > 1 or sizes.itemsize < 4
        self._regathers = self._has_fsdp and layout.divides("weights")
        self._reduces_each_time = self._has_fsdp and layout.divides("gradients")
        self._is_first, self._is_last = holding.layers.start == 0, holding.is_last
        tokens = architecture.tokens_per_sample // layout.context
        output = spec.lengths[-1] // layout.context
        self._embedding = spec.embedding.memory(sizes, tokens) if self._is_first else []
        self._head = spec.head.memory(sizes, output) if self._is_last else []
        self._loss = spec.head.loss_memory(sizes, output)
        self._is_tied, self._lookups = spec.head.table.tied, len(spec.lengths)
        self._stream, self._output = sizes.stream(tokens), sizes.stream(output)
        self._stacks = [_Stack(each, sizes, self._recompute) for each in holding.stacks]
        # What FSDP2 has last handed to a collective, and holds until the next.
        self._gathered = self._reduced = 0

    def forward(self, first: bool) -> Ledger:
        """`first` is for a step's first micro-batch."""
        ledger, gathers = Ledger(), self._has_fsdp and (first or self._regathers)
        if gathers:
            self._gather(ledger, self._holding.rest)
        _forward(ledger, self._embedding)
        for stack in self._stacks:
            lent = stack.shared.forward - stack.shared.kept
            ledger.add("activations", stack.shared.kept)
            ledger.add("temporaries", lent)
            for times in (1, len(stack.layers) - 1):  # the first meets another group's buffer
                if times:
                    ledger.replay(self._layer_forward(stack, gathers), times)
            _forward(ledger, stack.ending)
            ledger.free("temporaries", lent)
        _forward(ledger, self._head)
        if self._is_last:
            ledger.borrow("temporaries", self._loss.forward)
            ledger.add("temporaries", self._loss.kept)
        else:  # the schedule keeps the output
            ledger.add("activations", self._stream)
        ledger.free("buffers", self._gathered)
        self._gathered = 0
        return ledger

    def backward(self, first: bool, last: bool) -> Ledger:
        """`last` is for the micro-batch that reduces the gradients, where there is no pipeline."""
        ledger, rest = Ledger(), self._holding.rest
        is_new = first or self._reduces_each_time or self._itemsize < 4  # else added in place
        table = self._loss.weights * self._itemsize
        earlier = [None, *(stack.group for stack in self._stacks)]
        self._prefetch(ledger, earlier[-1])
        made = 0  # of the gradients outside the layers
        if self._is_last:
            ledger.free("temporaries", self._loss.kept)
            # A tied table's gradient waits for the embedding's.
            made = table * (is_new or (self._is_first and self._is_tied))
            ledger.add("gradients", made)
        self._backward(ledger, self._head, self._output, is_new)
        for stack, before in reversed(list(zip(self._stacks, earlier, strict=False))):
            self._backward(ledger, stack.ending, stack.stream, is_new)
            count, shared = len(stack.layers), 0
            # The stack's last layer, those between, and its first.
            for times, then in ((count > 1, stack.group), (count - 2, stack.group), (1, before)):
                if times > 0:
                    ledger.replay(self._layer_backward(stack, then, first, last, is_new), times)
                    # What the layers share has a gradient from now on.
                    ledger.add("temporaries", stack.shared.backward - shared)
                    shared = stack.shared.backward
            ledger.free("temporaries", shared)
            ledger.free("activations", stack.shared.kept)
        self._backward(ledger, self._embedding, self._stream, is_new)
        if self._is_first:
            # A later lookup leaves a gradient for the first, unless one is waiting already.
            waits = self._lookups > 1 and not (self._is_last and self._is_tied)
            ledger.borrow("gradients", table * (1 + waits) + self._stream)
        if not self._is_last:
            ledger.free("activations", self._stream)
        ledger.add("gradients", rest.count * self._itemsize * is_new - made)
        self._settle(ledger, rest, first, last)
        if last:
            self._release_reduced(ledger)
        return ledger

    def reduction(self) -> Ledger:
        """A pipeline reduces a stage's gradients after its last backward pass."""
        ledger = Ledger()
        if self._has_fsdp:
            self._reduce(ledger, self._holding.rest, 4, first=True)
            for stack in self._stacks:
                for times in (1, len(stack.layers) - 1):
                    layer = Ledger()
                    for group in filter(None, (stack.group, stack.experts)):
                        self._reduce(layer, group, 4, first=True)
                    ledger.replay(layer, times)
            self._release_reduced(ledger)
        return ledger

    def _layer_forward(self, stack: "_Stack", gathers: bool) -> Ledger:
        ledger = Ledger()
        if gathers:
            self._gather(ledger, stack.group)
        ledger.add("activations", stack.stream * self._recompute)
        for inner, operations in stack.runs:
            if inner and gathers:
                self._gather(ledger, inner)
            if self._recompute:
                ledger.borrow("temporaries", max(each.forward for each in operations))
            else:
                _forward(ledger, operations)
            if inner and self._regathers:
                ledger.free("working_weights", inner.count * self._itemsize)
        if self._regathers:
            ledger.free("working_weights", stack.group.count * self._itemsize)
        return ledger

    def _layer_backward(
        self, stack: "_Stack", then: Group | None, first: bool, last: bool, is_new: bool
    ) -> Ledger:
        ledger = Ledger()
        if self._regathers:
            ledger.add("working_weights", stack.group.count * self._itemsize)
            self._prefetch(ledger, stack.experts or then)
        if self._recompute:
            ledger.free("activations", stack.stream)
            for inner, operations in stack.runs:
                if inner and self._regathers:
                    ledger.add("working_weights", inner.count * self._itemsize)
                    self._prefetch(ledger, None)
                _forward(ledger, operations)
        small = stack.group.count  # the weights of the norms and biases
        for inner, operations in reversed(stack.runs):
            if inner and self._regathers:
                ledger.add("working_weights", inner.count * self._itemsize * (not self._recompute))
                self._prefetch(ledger, then)
            self._backward(ledger, operations, stack.stream, is_new)
            if inner:
                self._settle_beside(ledger, inner, 2 * stack.stream, first, last)
            else:
                small -= sum(each.weights for each in operations)
        ledger.add("gradients", small * self._itemsize * is_new)
        self._settle_beside(ledger, stack.group, stack.stream, first, last)
        return ledger

    def _settle_beside(
        self, ledger: Ledger, group: Group, passing: int, first: bool, last: bool
    ) -> None:
        """`passing` is the gradient of the group's input."""
        ledger.add("temporaries", passing)
        self._settle(ledger, group, first, last)
        ledger.free("temporaries", passing)

    def _backward(
        self, ledger: Ledger, operations: Sequence[Operation], stream: int, is_new: bool
    ) -> None:
        for operation in reversed(operations):
            gradient = operation.weights * self._itemsize
            ledger.add("gradients", gradient * is_new)
            ledger.borrow("temporaries", stream + operation.backward + gradient * (not is_new))
            ledger.free("activations", operation.kept)

    def _prefetch(self, ledger: Ledger, group: Group | None) -> None:
        """ZeRO-3 gathers the next layer's weights during a layer's backward pass."""
        ledger.free("buffers", self._gathered)
        self._gathered = 0
        if group and self._regathers:
            self._collect(ledger, group)

    def _gather(self, ledger: Ledger, group: Group) -> None:
        self._collect(ledger, group)
        ledger.add("working_weights", group.count * self._itemsize)

    def _collect(self, ledger: Ledger, group: Group) -> None:
        """The shards arrive in one buffer, in the working precision."""
        if group.shards > 1:
            size = group.count * self._itemsize
            ledger.add("buffers", size)
            ledger.borrow("buffers", size // group.shards * (self._itemsize < 4))
            ledger.free("buffers", self._gathered)
            self._gathered = size

    def _settle(self, ledger: Ledger, group: Group, first: bool, last: bool) -> None:
        """What FSDP2 does with a group's new gradients."""
        if not self._has_fsdp:
            return
        narrow = group.count * self._itemsize * (self._itemsize < 4)
        if self._reduces_each_time:
            self._reduce(ledger, group, self._itemsize, first, last or self._regathers)
        elif last:
            ledger.free("gradients", narrow * (not first))
            self._reduce(ledger, group, self._itemsize if first else 4, first=True)
        elif narrow:  # added up in fp32
            ledger.add("gradients", 4 * group.count * first - narrow)
            ledger.borrow("temporaries", group.largest * self._itemsize * first)

    def _reduce(
        self, ledger: Ledger, group: Group, itemsize: int, first: bool, reshards: bool = True
    ) -> None:
        if not group.count:
            return
        ledger.free("working_weights", group.count * self._itemsize * reshards)
        self._release_reduced(ledger)
        self._reduced, own = 4 * group.count, 4 * group.count // group.shards
        ledger.add("buffers", self._reduced)
        ledger.free("gradients", group.count * itemsize)
        ledger.add("gradients", own)
        ledger.free("gradients", own * (not first))

    def _release_reduced(self, ledger: Ledger) -> None:
        ledger.free("buffers", self._reduced)
        self._reduced = 0


class _Stack:
    """A stage's run of like layers."""

    def __init__(self, held: HeldStack, sizes: Footprint, recompute: bool) -> None:
        spec, self.group, self.experts = held
        length = spec.length // sizes.context
        self.layers, self.stream = spec.layers, sizes.stream(length)
        # A layer's operations, cut where they enter and leave a group inside the layer's own.
        runs = groupby(spec.layer.memory(sizes, length), lambda o: o.of_experts and self.experts)
        self.runs = [(inner or None, list(operations)) for inner, operations in runs]
        self.shared = spec.shared_memory(sizes, recompute)
        self.ending = spec.final_norm.memory(sizes, length) if spec.final_norm else []


def _forward(ledger: Ledger, operations: Sequence[Operation]) -> None:
    for operation in operations:
        ledger.borrow("temporaries", operation.forward)
        ledger.add("activations", operation.kept)
