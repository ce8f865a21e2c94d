"""Helpers with no reinforcement learning or finance content."""
