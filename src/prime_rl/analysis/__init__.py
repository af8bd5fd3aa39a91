"""One reader of stored runs, and the views on it: `rollouts`, `compare` with its report, and the dashboard."""
