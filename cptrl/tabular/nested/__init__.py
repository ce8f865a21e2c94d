"""Dynamic programming under nested shortfall risk."""
