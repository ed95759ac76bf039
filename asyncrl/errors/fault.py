"""One fault, and the report that people read about it."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, TypedDict, cast

Kind = Literal[
    "exception", "config", "bad_data", "crash", "hang", "memory", "non_finite", "disk", "stall", "killed", "requested"
]


class Phase(IntEnum):
    """What a child process is doing. It selects the deadline, and names the place in a report."""

    BOOT = 0
    IDLE = 1
    BUILD = 2
    RESET = 3
    STEP = 4
    CLOSE = 5
    POLICY = 6
    WAIT = 7
    MODEL = 8
    UPDATE = 9
    SAVE = 10
    LOOP = 11
    RENDER = 12
    CLUSTER = 13
    CALL = 14
    GOAL = 15

    @property
    def label(self) -> str:
        return _LABELS[self]

    @property
    def in_env(self) -> bool:
        return Phase.BUILD <= self <= Phase.CLOSE or self in (Phase.CALL, Phase.GOAL)


_LABELS = {
    Phase.BOOT: "start-up",
    Phase.IDLE: "its idle time",
    Phase.BUILD: "the env's constructor",
    Phase.RESET: "env.reset()",
    Phase.STEP: "env.step()",
    Phase.CLOSE: "env.close()",
    Phase.POLICY: "a call to the policy",
    Phase.WAIT: "a call to the inference server",
    Phase.MODEL: "the model's constructor",
    Phase.UPDATE: "an update",
    Phase.SAVE: "a checkpoint",
    Phase.RENDER: "env.render()",
    Phase.LOOP: "its event loop",
    Phase.CLUSTER: "a call to Ray",
    Phase.CALL: "a call into the env",
    Phase.GOAL: "env.compute_reward() or compute_terminated()",
}


class FaultJson(TypedDict):
    """A fault as status and events show it: the fields of `Fault`, with its `message` and its whole `report`."""

    message: str
    kind: Kind
    action: str
    detail: str
    who: str
    pid: int | None
    env: int | None
    phase: str | None
    where: str
    traceback: str
    output: str
    outcome: str
    advice: str
    node: str | None
    step: int | None
    episodes_cut: int
    reproduce: str
    report: str


@dataclass(frozen=True)
class Fault:
    """Who failed, where and why. A report reads "`who` `action` in `phase`: `detail`"."""

    kind: Kind
    action: str
    detail: str = ""
    who: str = "the run"
    pid: int | None = None
    env: int | None = None
    phase: Phase | None = None
    where: str = ""
    traceback: str = ""
    output: str = ""
    outcome: str = ""
    advice: str = ""
    node: str | None = None
    #: Which step of its episode the env was taking, counted from 1.
    step: int | None = None
    episodes_cut: int = 0
    #: What led to it, until that is stored. Then `reproduce` is the command that repeats it.
    journal: bytes | None = field(default=None, repr=False, compare=False)
    reproduce: str = ""

    @property
    def message(self) -> str:
        known = (("node", self.node), ("pid", self.pid), ("env", self.env))
        ids = ", ".join(f"{name} {value}" for name, value in known if value is not None)
        return "".join(
            (
                self.who[0].upper() + self.who[1:],
                f" ({ids})" if ids else "",
                f" {self.action}",
                "" if self.phase is None else f" in {self.phase.label}",
                f": {self.detail}" if self.detail else ".",
            )
        )

    @property
    def signature(self) -> tuple[str, ...]:
        """Equal for repeats of one fault, whichever worker, env or step they hit."""
        gist = re.sub(r"0x[0-9a-f]+|\d+", "#", self.detail)
        return (self.action, self.who.rstrip("0123456789"), str(self.phase), self.where, gist)

    def report(self) -> str:
        parts = [self.message]
        if self.where:
            parts.append(f"  at {self.where}")
        if self.step and self.kind != "bad_data":  # which says so itself
            parts.append(f"  in step {self.step:,} of its episode")
        if self.traceback:
            # The exception's own text already leads the report.
            parts.append(textwrap.indent(self.traceback.rstrip().removesuffix(self.detail).rstrip(), "  "))
        if self.output:
            parts.append("  Its last output:\n" + textwrap.indent(self.output.rstrip(), "    | "))
        again = self.reproduce and f"To see it again: {self.reproduce}"
        return "\n".join(parts + [line for line in (self.outcome, self.advice, again) if line])

    def scrubbed(self, redact: Callable[[str], str]) -> Fault:
        texts = ("action", "detail", "traceback", "output", "outcome", "advice")
        redacted: dict[str, Any] = {name: redact(getattr(self, name)) for name in texts}
        return replace(self, **redacted)

    def to_json(self) -> FaultJson:
        phase = None if self.phase is None else self.phase.name.lower()
        fields = {name: value for name, value in vars(self).items() if name != "journal"}
        return cast(FaultJson, {"message": self.message, **fields, "phase": phase, "report": self.report()})
