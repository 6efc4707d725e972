"""Atari envs. Importing this package registers ale-py's ids."""

from sb3_double_dueling.atari.wrapper import AtariWrapper

__all__ = ["AtariWrapper"]
