"""Loaded by every Python process that a runtime test starts. Keeps its traffic on loopback."""

import os
import sys

# A benchmark names the one other host, which is in a network namespace that it has made.
HOSTS = ("127.0.0.1", "::1", "localhost", os.environ.get("SECAGG_TEST_HOST"))


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
        if host not in HOSTS:
            raise PermissionError(f"tests stay on loopback, and {host} is not on it")


sys.addaudithook(refuse_other_hosts)

if os.environ.get("SECAGG_TEST_RUNTIME") == "nvflare":
    from nvflare.private.fed import authenticator

    # The original finds the address by connecting a UDP socket to a private network.
    authenticator._get_client_ip = lambda: "127.0.0.1"

if any(part.endswith(("flower-superlink", "flower-supernode")) for part in sys.orig_argv):
    from flwr.supercore.corestate import in_memory_corestate, sql_corestate

    # Flower starts an app's process anew unless it reports within 30 s. On a busy machine
    # none ever would. Dead SuperNodes are still noticed in the usual time.
    in_memory_corestate.HEARTBEAT_DEFAULT_INTERVAL = sql_corestate.HEARTBEAT_DEFAULT_INTERVAL = 900
