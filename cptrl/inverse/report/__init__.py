"""Text summaries and plots of a fit."""
