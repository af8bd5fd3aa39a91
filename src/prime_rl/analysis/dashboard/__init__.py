"""A read-only page for looking into runs, with plain JavaScript in `static/`."""
