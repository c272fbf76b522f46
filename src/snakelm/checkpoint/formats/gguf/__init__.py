"""GGUF, the file that llama.cpp and Ollama run. It is written, and not read."""
