"""Partition files, as the FeTS challenge writes them."""

import logging
from dataclasses import dataclass

from .._base.files import PathLike
from .._tables import read_table

log = logging.getLogger("secagg.federation")

NODE, SUBJECT, SPLIT = "Partition_ID", "Subject_ID", "TrainOrVal"
_HELD_OUT = {"train": False, "training": False, "val": True, "valid": True, "validation": True}


@dataclass(frozen=True)
class Partition:
    """One node's subjects. Without a TrainOrVal column all of them are in `train`."""

    train: tuple[str, ...]
    validation: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.train) + len(self.validation)


def read_partitions(path: PathLike) -> dict[str, Partition]:
    """The subjects of each Partition_ID, in the file's order.

    Raises `StorageError` if the file cannot be read, and `UsageError` if it lacks a column or a
    value, lists a subject twice, or has a TrainOrVal that is neither.
    """
    table = read_table(path, expect=(NODE, SUBJECT))
    for note in table.notes:
        log.warning("%s", note)
    splits = table.texts(SPLIT) if SPLIT in table else ["train"] * len(table)
    subjects: dict[str, tuple[list[str], list[str]]] = {}
    first_row: dict[str, int] = {}
    rows = zip(table.texts(NODE), table.texts(SUBJECT), splits, strict=True)
    for row, (node, subject, split) in enumerate(rows):
        if node is None or subject is None:
            raise table.error(row, NODE if node is None else SUBJECT, "the value is missing")
        if subject in first_row:
            line = table.lines[first_row[subject]]
            raise table.error(row, SUBJECT, f"this subject is listed on line {line} already")
        first_row[subject] = row
        held_out = _HELD_OUT.get((split or "").lower())
        if held_out is None:
            raise table.error(row, SPLIT, "write train or val")
        train, validation = subjects.setdefault(node, ([], []))
        if held_out:
            validation.append(subject)
        else:
            train.append(subject)
    return {
        node: Partition(tuple(train), tuple(validation))
        for node, (train, validation) in subjects.items()
    }
