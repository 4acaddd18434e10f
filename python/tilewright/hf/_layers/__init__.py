"""Patches a model's layers, one by one."""
