"""Compiled loops that several operations share. They take addresses of float32 memory, and check no bounds."""
