"""Runs a method on clients: one at a time (`loop`), or many at once (`cohort`)."""
