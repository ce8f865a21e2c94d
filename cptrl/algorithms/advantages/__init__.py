"""Advantage estimators for the CPT policy gradient."""
