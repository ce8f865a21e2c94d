"""Uncertainty, identifiability and model comparison."""
