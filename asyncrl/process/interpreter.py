"""How a fresh Python is started. It inherits no lock or connection, and never re-imports the user's script."""

import os
import sys

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
#: The children share the cores, so a thread that waits for its team must soon give way to them.
_NO_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}


class Interpreter:
    """Fixed when it is made, so that a replacement starts like the first child whatever the host has changed since."""

    def __init__(self) -> None:
        self._path = [os.path.abspath(entry) for entry in [*sys.path, ""]]  # noqa: PTH100
        self.environment = {**dict.fromkeys(_THREAD_VARIABLES, "1"), **_NO_SPINNING, **os.environ}
        self.environment.pop("ASYNCRL_TOKEN", None)

    def calling(self, module: str, *literals: object) -> list[str]:
        """The arguments that make Python call `module.main(*literals)`."""
        code = f"import sys; sys.path[:] = {self._path!a}; from {module} import main; main(*{literals!a})"
        return ["-u", "-c", code]
