"""Loaded by every Python process that a runtime test starts, to keep its traffic on loopback."""

import os
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
        if host not in ("127.0.0.1", "::1", "localhost"):
            raise PermissionError(f"tests stay on loopback, and {host} is not on it")


sys.addaudithook(refuse_other_hosts)

if os.environ.get("SECAGG_TEST_RUNTIME") == "nvflare":
    from nvflare.private.fed import authenticator

    # The original finds the address by connecting a UDP socket to a private network.
    authenticator._get_client_ip = lambda: "127.0.0.1"
