"""A loader's position, its saved state, and how an epoch goes on after a change."""
