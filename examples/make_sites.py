"""Set up a server and four sites in one folder, to try Flower or NVFlare on one machine.

Real parties each run only their own commands, on their own machines: see docs/guides/sites.md.
"""

import argparse
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)


def secagg(*words: str) -> str:
    command = [sys.executable, "-m", "secagg", *words]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


sites = [f"site-{number}" for number in range(1, 5)]
secagg("identity", "server", "-o", "server.key")
for site in sites:
    secagg("site", site)

keys = [f"{site}.pub" for site in sites]
options = ["--aggregator", "server.pub", "--threshold", "2/3", "--handshake"]
fingerprint = secagg("terms", *keys, *options, "-o", "federation.terms").split()[-1]

for site in sites:
    secagg("accept", "federation.terms", "--site", f"{site}.json", "--fingerprint", fingerprint)
print(f"made {folder}, under the terms {fingerprint}")
