"""Kinds of file that hold arrays. Here they are read and laid out without loading any."""
