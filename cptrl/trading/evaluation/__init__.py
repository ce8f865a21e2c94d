"""Backtests, metrics, significance tests and walk-forward evaluation."""
