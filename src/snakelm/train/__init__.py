"""Training. `train` starts the ranks; `loop.py` is what each of them does."""

from snakelm.train.session import train

__all__ = ["train"]
