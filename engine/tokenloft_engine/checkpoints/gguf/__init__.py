"""GGUF, llama.cpp's format: one file, or a numbered set, with the config, the tokenizer and the weights."""
