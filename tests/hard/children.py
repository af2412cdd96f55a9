"""Run a function in a forked child, which can be capped, raced or killed."""

import os
import signal
import sys
import traceback
import warnings


def start(function, *arguments):
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Other tests leave idle threads behind, whose locks these children never take.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def succeeds(function, *arguments):
    return wait(start(function, *arguments)) == 0
