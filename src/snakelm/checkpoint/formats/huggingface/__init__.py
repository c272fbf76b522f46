"""Hugging Face folders, without transformers."""
