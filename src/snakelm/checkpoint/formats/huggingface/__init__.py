"""Hugging Face folders, without transformers. Only `reader` and `writer` import torch."""
