"""Fused operations, each beside its plain reference. The sizes here are the planner's too."""

from typing import NamedTuple

IGNORED_LABEL = -100  # a position without a loss

QUERY_TILE = 256  # of the attention that needs no fused kernel
CPU_LOSS_CHUNK, LOSS_CHUNK = 1024, 4096  # tokens whose logits exist at a time
NEWTON_SCHULZ_STEPS = 5
GROUPED_ALIGNMENT = 16  # bytes, of a row in the grouped matmul

BITS = {"int8": 8, "int4": 4}
OUTPUT_BITS = 8  # of a quantised model's output layer, which loses most from fewer
GROUP_SIZES = {8: 64, 4: 32}  # columns to a scale, by bits
SMALLEST_GROUP = 8  # below this, the scales would take much of what the integers save
# Weights expanded at a time. A CPU's stay in its cache until they are used. An accelerator's take
# few launches, and are still small beside a nearly full device.
CPU_EXPANDED, EXPANDED = 1 << 19, 1 << 24
MOST_PRUNED_ROWS = 4  # with more, the output layer is compute-bound, and pruning gains nothing


class AttentionFeatures(NamedTuple):
    """What a model's layers ask of an attention kernel, between them."""

    head_size: int
    dropout: float = 0.0
    prefix_lm: bool = False
    biased: bool = False
    group_size: int = 1  # the query heads that read one KV head
    rotary: bool = False  # then queries, keys and values are no views of one tensor
    window: bool = False  # a sliding one that is shorter than the text
    documents: bool = False  # several in a sample, which must not see each other

    @property
    def has_mask(self) -> bool:
        """Other than the causal one."""
        return self.prefix_lm or self.biased or self.window or self.documents
