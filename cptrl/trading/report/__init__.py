"""Backtest reports: one self-contained HTML page, and the ledger as CSV."""
