"""Measuring what each batch norm sees, to replace its running statistics or to check them."""
