"""Stepping envs, for training and for evaluation. Atari has a package of its own."""
