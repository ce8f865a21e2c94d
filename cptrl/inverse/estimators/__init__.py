"""Likelihood maximisation and pooling."""
