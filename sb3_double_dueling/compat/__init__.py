"""Fitting into SB3: its base classes, its buffers, its files, and what users override."""
