"""Metrics as TensorBoard event files."""

import io
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from asyncrl.files import append
from asyncrl.telemetry.events import Event

_NOT_PLOTTED = ("time", "event", "steps", "best")
_GROUPS = ("info", "info_sum")


def append_events(path: Path, events: Iterable[Event]) -> None:
    """Plotted by env steps. A start or a restore makes TensorBoard drop what lies past it."""
    writer = RecordWriter(buffer := io.BytesIO())
    for event in events:
        record = event_pb2.Event(wall_time=event["time"], step=event["steps"])
        if event["event"] == "started":
            writer.write(event_pb2.Event(wall_time=event["time"], file_version="brain.Event:2").SerializeToString())
        if event["event"] in ("started", "restored"):
            record.step += 1
            record.session_log.status = event_pb2.SessionLog.START
        else:
            groups = _GROUPS if event["event"] == "evaluation" else ()
            means = {f"{group}/{key}": mean for group in groups for key, mean in event.get(group, {}).items()}
            for name, value in (event | means).items():
                if name not in _NOT_PLOTTED and isinstance(value, int | float):
                    tag = f"eval/{name}" if event["event"] == "evaluation" else name
                    record.summary.value.add(tag=tag, simple_value=value)
        writer.write(record.SerializeToString())
    path.parent.mkdir(exist_ok=True)
    append(path, buffer.getvalue())
