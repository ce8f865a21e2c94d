"""Estimation of preferences, with their uncertainty, from observed decisions."""

import lazy_loader

# __init__.pyi lists the exports. They load on first use, so that `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
