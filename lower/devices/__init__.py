"""Back ends for machines other than the host's CPU."""
