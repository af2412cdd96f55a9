"""Running a step that must not stop halfway."""

import _thread
from collections.abc import Callable


def uninterrupted(step: Callable[[], None]) -> None:
    """Run `step` in a thread, where no signal's handler can raise. Ctrl-C takes effect after it.

    The low-level module is used because an interrupt can leave `threading`'s own state broken.
    """
    failures: list[BaseException] = []
    started: list[bool] = []
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        started.append(True)
        try:
            step()
        except BaseException as error:
            failures.append(error)
        finally:
            started.clear()
            done.release()

    try:
        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:  # the interpreter is shutting down, or is out of threads
            run()
        done.acquire()
    except BaseException:
        if started:
            done.acquire()
        raise
    if failures:
        raise failures.pop()
