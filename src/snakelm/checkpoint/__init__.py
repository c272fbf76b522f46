"""Stored weights: the native format, and conversion to and from others."""
