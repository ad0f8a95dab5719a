"""TensorBoard events, written at once. The usual writer's thread would meet a full disk with a traceback."""

import io
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from gan.system.files import append_bytes


class Events:
    def __init__(self, folder: Path, step: int) -> None:
        """A new file, which makes TensorBoard forget what earlier ones hold beyond `step`."""
        folder.mkdir(exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in values.items()]
        self._write(step=step, summary=Summary(value=entries))

    def image(self, step: int, png: bytes, height: int, width: int) -> None:
        image = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._write(step=step, summary=Summary(value=[Summary.Value(tag="samples", image=image)]))

    def _write(self, **content: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **content).SerializeToString())
        append_bytes(self.path, record.getvalue())
