"""From a corpus to a trained language model, generated text and an MFU report."""

__version__ = "0.1.0"
