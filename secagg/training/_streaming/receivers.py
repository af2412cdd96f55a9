"""The metrics receivers that ship with secagg."""

import json
import math
from typing import Any
from urllib.parse import quote

from ..._base.extras import require
from ..._base.files import PathLike, as_path
from .stream import MetricRecord, MetricsReceiver, MetricValue

JSON_LINES_VERSION = 1


class JsonLinesReceiver(MetricsReceiver):
    """Appends one JSON object per record to a file. NaN and infinity become null.

    Raises:
        UsageError: `path` is no path.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)

    def initialize(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a", encoding="utf-8", buffering=1)

    def save(self, record: MetricRecord) -> None:
        fields = {"version": JSON_LINES_VERSION, **vars(record), "value": _finite(record.value)}
        self._file.write(json.dumps(fields) + "\n")

    def finalize(self) -> None:
        self._file.close()


class TensorBoardReceiver(MetricsReceiver):
    """Writes TensorBoard event files, one run (a sub-folder) per origin.

    Raises:
        UsageError: `folder` is no path, or TensorBoard is not installed.
    """

    def __init__(self, folder: PathLike) -> None:
        require("tensorboard", "tensorboard")
        self._folder = as_path(folder)
        self._writers: dict[str, Any] = {}

    def save(self, record: MetricRecord) -> None:
        writer = self._writer(record.origin)
        when = (record.step, record.time)
        if isinstance(record.value, str):
            writer.add_text(record.tag, record.value, *when)
        elif isinstance(record.value, dict):
            for key, value in record.value.items():
                writer.add_scalar(f"{record.tag}/{key}", value, *when)
        else:
            writer.add_scalar(record.tag, record.value, *when)

    def finalize(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _writer(self, origin: str) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if origin not in self._writers:
            # Escaped, so that an origin such as "../x" stays one folder inside ours.
            run = quote(origin, safe=" ").replace(".", "%2E")
            self._writers[origin] = SummaryWriter(str(self._folder / run), flush_secs=5)
        return self._writers[origin]


def _finite(value: MetricValue) -> object:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return value if isinstance(value, str) or math.isfinite(value) else None
