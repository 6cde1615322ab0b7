"""What samplers return: draws, the checks on them, their modes and their summaries."""
