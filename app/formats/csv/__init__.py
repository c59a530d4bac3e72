"""Writing CSV."""
