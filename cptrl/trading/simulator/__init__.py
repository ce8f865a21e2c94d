"""The batched market and its gym-trading-env adapter."""
