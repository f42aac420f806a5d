"""From a source of samples to a federation of clients."""
