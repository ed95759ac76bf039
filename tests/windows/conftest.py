"""These tests run on Windows. Elsewhere, test_windows.py runs them under Wine."""

import sys

collect_ignore_glob = [] if sys.platform == "win32" else ["*.py"]
