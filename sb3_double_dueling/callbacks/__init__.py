"""Callbacks: diagnostics and checkpoints."""
