"""Takes a fit with min_ranks through the loss and the return of ranks."""
