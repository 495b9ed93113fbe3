"""The choice of a back end, made when a program is lowered."""
