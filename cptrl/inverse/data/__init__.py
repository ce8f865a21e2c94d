"""Readers of choice data."""
