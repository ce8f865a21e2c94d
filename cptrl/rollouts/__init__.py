"""Collection and evaluation of batches of whole episodes."""
