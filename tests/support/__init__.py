"""All that test files share. No test file imports another."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
#: Files that the first release wrote. None is ever written again.
FIXTURES = ROOT / "tests" / "fixtures" / "v1"
