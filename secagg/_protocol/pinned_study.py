"""A study as terms hold it. To the protocol it is only text that the fingerprint covers."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass

from .._base.errors import UsageError

MAX_STUDY_BYTES = 2**24


class Pinnable(ABC):
    """What `Terms(study=...)` takes. The rooms above give the text its meaning."""

    @abstractmethod
    def _pinned(self) -> "PinnedStudy": ...


@dataclass(frozen=True)
class PinnedStudy(Pinnable):
    """`text` is a JSON object, which docs/reference/format-study.md describes."""

    text: str

    def __post_init__(self) -> None:
        try:
            is_study = isinstance(self.title, str)
        except (ValueError, TypeError, LookupError, RecursionError):
            is_study = False
        if not is_study or len(self.text.encode()) > MAX_STUDY_BYTES:
            raise UsageError(f"the study has no title, or takes over {MAX_STUDY_BYTES:,} bytes")

    @property
    def title(self) -> str:
        title: str = json.loads(self.text)["file"]["title"]
        return title

    def _pinned(self) -> "PinnedStudy":
        return self


def pinned(study: object) -> PinnedStudy:
    if not isinstance(study, Pinnable):
        raise UsageError("study must be a Study; get one from secagg.Study.load(path)")
    return study._pinned()
