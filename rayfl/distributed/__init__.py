"""Runs on Ray: a driver actor over a pool of client actors."""
