"""A NumPyro model as a density: reading it, checking it, its coordinates and its predictions."""
