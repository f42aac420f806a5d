"""Experiments and sweeps as typed settings: how they are read and overridden, and when two are the same."""
