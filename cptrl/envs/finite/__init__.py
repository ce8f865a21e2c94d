"""Finite Markov decision processes."""

from cptrl.envs.finite.mdp import FiniteMDP as FiniteMDP
