"""An aggregator in a fresh process, so that its memory is its own."""

import multiprocessing
import re
import time
from pathlib import Path

import secagg


def run_round(session, key_path, reply_to, **options):
    """Return the mean, its error bound, and the aggregator's peak megabytes and CPU seconds.

    `reply_to(name, message)` plays the nodes in this process, and returns None for a silent one.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    hub = context.Process(target=_serve, args=(theirs, session.to_bytes(), key_path, options))
    hub.start()
    theirs.close()
    try:
        while (call := ours.recv())[0] is not None:
            ours.send(reply_to(*call))
        return call[1:]
    finally:
        ours.close()
        hub.join()


def _serve(pipe, session, key_path, options):
    def exchange(messages):
        for name in messages:
            pipe.send((name, messages[name]))
            if (reply := pipe.recv()) is not None:
                yield name, reply

    hub = secagg.Aggregator(secagg.Session.from_bytes(session), secagg.Identity.load(key_path))
    result = secagg.drive(hub.open_round(1, **options), exchange)
    mean = result.mean
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6
    pipe.send((None, mean, result.error_bound, peak, time.process_time()))
