"""Samplers, their results and their diagnostics."""
