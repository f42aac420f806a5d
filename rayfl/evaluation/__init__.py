"""All of scoring: each client's scores, the metrics that they add up to, and the diagnostics."""
