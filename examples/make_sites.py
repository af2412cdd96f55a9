"""Make the files of a server and four sites, to try Flower or NVFlare on one machine.

In a real federation each party makes only its own key.
"""

import argparse
import json
from pathlib import Path

from secagg import Identity, Session

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)
server = Identity.generate("server")
sites = [Identity.generate(f"site-{number}") for number in range(1, 5)]
roster = Session([site.public for site in sites], server.public).roster_fingerprint

server.save(folder / "server.key")
for site in sites:
    site.save(folder / f"{site.name}.key")
    config = {
        "identity": f"{site.name}.key",
        "state": f"{site.name}-state",
        "roster": roster,
        "threshold": "2/3",
    }
    (folder / f"{site.name}.json").write_text(json.dumps(config, indent=2))
print(f"made {folder}, for the roster {roster}")
