"""`infer`: explore a target, fit a flow to what was found, sample exactly, and check."""
