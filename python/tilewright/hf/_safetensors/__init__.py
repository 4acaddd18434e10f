"""Reads a model from a folder of safetensors, which may be quantised."""
