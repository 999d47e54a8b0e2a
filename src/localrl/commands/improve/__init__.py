"""`localrl improve`: rounds of use, gating and training, in which only a better model takes over."""
