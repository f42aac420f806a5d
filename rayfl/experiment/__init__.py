"""The typed experiment, and the run folder that it writes."""
