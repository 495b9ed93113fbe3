"""Folding batch norms into the kernels before them, for inference."""
