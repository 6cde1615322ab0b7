"""Densities fitted to draws by regression, in NumPy, with nothing to compile."""
