"""What is particular to PyTorch: autograd, torch.compile and its distributed tensors."""
