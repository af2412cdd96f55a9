"""Keeping a site's own log away from NVFlare, which can stream its logs to the server."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from logging.handlers import RotatingFileHandler

from ..._node.site_folder import SiteFolder

LOG_FILE = "site.log"
_LOG_BYTES = 2**22


@contextmanager
def private_log(site: SiteFolder) -> Iterator[None]:
    """Send all that secagg logs to a file in the site's state folder, and nowhere else.

    Those lines hold the site's own scores, and tracebacks that may quote its rows.
    """
    site.runs.prepare()
    path = site.state / LOG_FILE
    handler = RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("secagg")
    with closing(handler):
        did_propagate, logger.propagate = logger.propagate, False
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.propagate = did_propagate
