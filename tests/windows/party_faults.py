"""Calls that make a party stall or die in the middle of its next change to a node's file."""

import os
import signal
import sqlite3
import time
from pathlib import Path


def die():
    os.kill(os.getpid(), signal.SIGTERM)  # On Windows that is TerminateProcess: nothing unwinds.


def stall():
    Path("stalled").touch()
    time.sleep(2)


def at_commit(action, moment):
    """`moment` is "before" or "after" the commit of the next transaction that writes."""
    connect, act = sqlite3.connect, globals()[action]

    class Faulty(sqlite3.Connection):
        def execute(self, statement, *values):
            if statement != "COMMIT" or not self.total_changes:
                return super().execute(statement, *values)
            sqlite3.connect = connect
            if moment == "before":
                act()
            cursor = super().execute(statement)
            if moment == "after":
                act()
            return cursor

    sqlite3.connect = lambda *args, **options: connect(*args, **options, factory=Faulty)
