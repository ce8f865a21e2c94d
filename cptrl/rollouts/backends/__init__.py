"""Implementations of `RolloutBackend`."""
