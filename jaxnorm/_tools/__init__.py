"""Tools for whole models. Each folder is one job, with a linen and an NNX front end."""
