"""Exact evaluation and planning for the CPT value of the episode return."""
