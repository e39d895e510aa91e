import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from unittest import mock

from support import ROOT

EXAMPLE = ROOT / "examples" / "distributed.py"


def test_example_learns_and_its_workers_agree():
    command = [sys.executable, EXAMPLE, "--rows", "1000", "--steps", "40"]
    unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1"}  # Each write reaches the shared pipe.
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, env=unbuffered
    )
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):  # After a time-out, its workers too.
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    assert len(output.splitlines()) == 4, output
    first, last = map(float, re.findall(r"^step \d+: loss (\d+\.\d{4})$", output, re.M))
    assert last < first / 2
    checksum = r"^worker [01] on (?:the CPU|\d+ GPU\(s\)): checksum of the tables ([0-9a-f]{8})$"
    one, other = re.findall(checksum, output, re.M)
    assert one == other


def test_a_line_is_one_write():
    """The run above shows a line written in pieces only if the workers happen to collide."""
    with contextlib.redirect_stdout(mock.Mock()) as stdout:
        runpy.run_path(str(EXAMPLE))["report"]("a line")
    assert stdout.mock_calls == [mock.call.write("a line\n"), mock.call.flush()]
