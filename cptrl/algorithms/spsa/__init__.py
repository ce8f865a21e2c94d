"""The gradient-free baseline, CPT-SPSA-G."""
