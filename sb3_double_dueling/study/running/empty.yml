# A job carries its settings in full, so the zoo is given this file to add them to.
default: {}
atari: {}
