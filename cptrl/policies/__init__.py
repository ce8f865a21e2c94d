"""Policies: networks from an episode's history to a distribution over actions.

The episode is the last axis here: inputs are `[steps, features, episodes]`. With few features and
many episodes, that is the layout in which every operation vectorises.
"""
