"""Tables and reports that set runs side by side."""
