"""What linen and NNX layers share: everything but the handling of variables."""
