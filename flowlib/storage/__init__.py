"""Files: their format, how they are written, and checkpoints."""
