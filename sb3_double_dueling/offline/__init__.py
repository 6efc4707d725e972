"""Logged data: reading it, storing it in the replay, and learning from the replay alone."""
