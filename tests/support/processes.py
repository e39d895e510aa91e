"""Python in a process of its own."""

import os
import subprocess
import sys


def environment(**variables):
    """The environment in which a new process imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables}


def python(*arguments, **variables):
    """Runs Python with these arguments and environment variables. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
