"""What REDCap adds to an export, by the names of its raw and its labelled form."""

from collections.abc import Sequence

from .cells import quoted
from .table import Table

_REPEAT_INSTRUMENT = ("redcap_repeat_instrument", "Repeat Instrument")
_REPEAT_INSTANCE = ("redcap_repeat_instance", "Repeat Instance")
_EVENT = ("redcap_event_name", "Event Name")
_FORM_STATES = {"", "0", "1", "2", "0.0", "1.0", "2.0"}  # incomplete, unverified and complete
_FORM_STATES |= {"Incomplete", "Unverified", "Complete"}


def is_bookkeeping(tables: Sequence[Table], name: str) -> bool:
    """Whether a column says how far a form was filled in, or which form a row is.

    The state of the outcome's form would give the outcome away, and no new patient has it yet.
    """
    if name in (*_REPEAT_INSTRUMENT, *_REPEAT_INSTANCE):
        return True
    if not (name.endswith("_complete") or name == "Complete?"):
        return False
    cells = {
        cell
        for table in tables
        for own, column in zip(table.names, table.columns, strict=True)
        if own == name  # a labelled export has a "Complete?" for each form
        for cell in column
    }
    # One that is only ever 0 or 1 may be a yes or no of the study's own.
    return cells <= _FORM_STATES and not cells <= {"", "0", "1", "0.0", "1.0"}


def note_several_rows(tables: Sequence[Table], group: str | None, notes: list[str]) -> None:
    """An export's first column is always the record's id, whatever it is called."""
    for table in tables:
        causes = [name for name in (*_REPEAT_INSTRUMENT, *_EVENT) if name in table.names]
        records = table.columns[0]
        if not causes or len(set(records)) == len(records):
            continue
        note = (
            f"{table.source} has several rows for a record, by {quoted(causes[0])}, and they are "
            "not joined: each needs its own label and features"
        )
        if group is None:
            note += f"; pass --group {quoted(table.names[0])} to hold out a record's rows together"
        notes.append(note)
