"""Files: atomic writes, models and replays, and checkpoints."""
