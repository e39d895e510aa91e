import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed.py"


def test_example_learns_and_its_workers_agree():
    command = [sys.executable, EXAMPLE, "--rows", "1000", "--steps", "40"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):  # After a time-out, its workers too.
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
    one, other = re.findall(r"tables ([0-9a-f]{8})", output)
    assert one == other
