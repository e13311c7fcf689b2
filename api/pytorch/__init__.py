"""Support for PyTorch: autograd, torch.compile and its distributed tensor classes."""
