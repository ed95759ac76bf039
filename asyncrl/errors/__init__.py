"""What can go wrong, in the words that every layer shares."""

from typing import Any

from asyncrl.errors.fault import Fault, Phase

__all__ = [
    "BadCall",
    "BadData",
    "BadPolicy",
    "CallFailed",
    "CheckpointError",
    "ConfigError",
    "Fault",
    "NeedsFreshProcess",
    "NotRunning",
    "Phase",
    "RunFailed",
]


class ConfigError(ValueError):
    """The request cannot work as given, so trying again is pointless. The command line exits with 2."""


class CheckpointError(Exception):
    """No usable checkpoint could be read."""


class BadData(Exception):
    """An env returned something that must not be trained on."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


class BadCall(Exception):
    """A call into an env does not fit it, so none of the env's code has run."""


class BadPolicy(ArithmeticError):
    """The model produced something that must not reach an env."""


class NotRunning(RuntimeError):
    """The request does not fit the run's state."""


class CallFailed(Exception):
    """A call into the envs, through `Run.call` or its kin, failed in one of them. The message is the report."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.report()


class NeedsFreshProcess(BaseException):
    """A process that holds envs asks to be replaced. The fault behind it has been reported already."""


class RunFailed(Exception):
    """A fault ended the run. The message is the whole failure report; `status` is the run's last status."""

    def __init__(self, fault: Fault, status: dict[str, Any] | None = None) -> None:
        super().__init__(fault, status)
        self.fault = fault
        self.status = status

    def __str__(self) -> str:
        return self.fault.report()
