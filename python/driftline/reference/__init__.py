"""PyTorch, lent to the native command: load a model, record its operations and replay them."""
