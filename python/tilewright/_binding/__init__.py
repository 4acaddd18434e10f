"""What the ops' wrappers share: reading tensors, packing calls, torch.compile and autograd."""
