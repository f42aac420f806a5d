"""The rounds and the scoring of a run, independent of where its tasks execute."""
