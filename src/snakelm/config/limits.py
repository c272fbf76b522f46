"""The largest sizes that a run may ask for. Each is far above real use, and catches a slip.

docs/limits.md and docs/reference/keys-and-flags.md state these.
"""

from typing import Annotated

from pydantic import Field

MOST_LAYERS = 1 << 10
MOST_EXPERTS = 1 << 10  # in a layer
MOST_HIDDEN = 1 << 18
MOST_SAMPLES = 1 << 44  # in a whole run
MOST_RANKS = 1 << 20

Layers = Annotated[int, Field(gt=0, le=MOST_LAYERS)]
Heads = Annotated[int, Field(gt=0, le=1 << 12)]
Experts = Annotated[int, Field(ge=0, le=MOST_EXPERTS)]
Hidden = Annotated[int, Field(gt=0, le=MOST_HIDDEN)]
Width = Annotated[int, Field(gt=0, le=1 << 22)]
Tokens = Annotated[int, Field(gt=0, le=1 << 24)]  # in a sequence or a vocabulary
Batch = Annotated[int, Field(gt=0, le=1 << 20)]
Steps = Annotated[int, Field(gt=0, le=1 << 32)]
Ranks = Annotated[int, Field(gt=0, le=MOST_RANKS)]
Beams = Annotated[int, Field(gt=0, le=1 << 12)]
