"""Reinforcement learning under Cumulative Prospect Theory."""

import lazy_loader

from cptrl.envs.registration import register as _register

# __init__.pyi lists the exports. They load on first use, so that `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_register()
