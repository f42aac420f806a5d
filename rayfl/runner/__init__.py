"""One run: preparing it, driving it to its end, resuming it, and opening its result."""
