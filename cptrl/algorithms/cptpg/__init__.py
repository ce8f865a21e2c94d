"""The CPT policy gradient."""
