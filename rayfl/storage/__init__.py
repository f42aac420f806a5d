"""What rayfl stores: run and sweep folders, checkpoints, clients' states and tables."""
