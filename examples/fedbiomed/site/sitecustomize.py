"""Put this folder on PYTHONPATH, and the process that `fedbiomed node start` spawns runs it."""

from secagg.integrations.fedbiomed import install

install()
