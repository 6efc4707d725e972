"""Atari envs. Importing this package registers ale-py's ids."""

from sb3_double_dueling.atari.native import NativeAtari, make_native_atari_env
from sb3_double_dueling.atari.wrapper import AtariWrapper

__all__ = ["AtariWrapper", "NativeAtari", "make_native_atari_env"]
