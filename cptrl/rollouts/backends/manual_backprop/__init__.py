"""The built-in policies with hand-derived backward passes, in plain torch operations.

A rollout writes each step's activations to a preallocated buffer, so the first gradient step on a
batch needs no second forward pass.
"""
