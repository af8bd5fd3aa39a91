"""A local, read-only page for looking into runs."""
