"""What passes between the processes of a run, and the folder that it passes through."""
