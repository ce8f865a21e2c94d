"""Policy optimisation: CPT-PG, SPSA, and their advantages, losses and optimiser."""
