"""The ids with which GLM marks blanks and their fillings. The vocabulary's size decides."""

from typing import NamedTuple

ICETK_ROWS = 150528  # of GLM-130B's embedding
ICETK_IDS = 150008  # the rest is padding


class Markers(NamedTuple):
    eos: int  # ends a context that does not end in a blank
    mask: int  # a short blank
    gmask: int  # a blank that runs to the end of the text
    smask: int  # a blank for a sentence. It is filled like a short one
    sop: int  # starts a filling
    eop: int  # ends it


def markers_for(vocab_size: int) -> Markers:
    """icetk has its own. Any other vocabulary gets them as its last ids."""
    if vocab_size == ICETK_ROWS:
        return Markers(eos=20002, mask=150000, gmask=150001, smask=150002, sop=150004, eop=150005)
    return Markers(*range(vocab_size - len(Markers._fields), vocab_size))
