"""Porting norms and their weights from PyTorch, without importing it."""
