"""Looking for a file that a process on another host makes or deletes."""

import os
from pathlib import Path


def exists_now(path: Path) -> bool:
    """`path.exists()`, for polling.

    An NFS client remembers that a name was missing until it next asks the server about the folder, which by default
    may be a minute later. Opening the folder makes it ask.
    """
    for folder in path.parents:  # a folder that was missing is remembered in the same way
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except OSError:
            continue
        break
    return path.exists()
