"""Reads a model, its config and its tokenizer from a GGUF file."""
