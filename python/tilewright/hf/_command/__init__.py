"""`python -m tilewright generate`."""
