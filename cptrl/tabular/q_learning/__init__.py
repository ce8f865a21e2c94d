"""Risk-sensitive Q-learning."""
