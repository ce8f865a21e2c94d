"""Observation features and the look-ahead check."""
