"""Which of a model's parameters belong to its norms."""
