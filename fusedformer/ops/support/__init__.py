"""What the ops share: the choice of backend, checks, dtypes, and registration with torch."""
