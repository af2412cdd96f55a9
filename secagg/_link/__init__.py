"""The link between a study's server and its sites, whatever they compute. No torch is loaded here.

- `messages` are what the two say to each other, and `remote` is the public `RemoteSites`.
- `link` is the server's side of one session: greetings, handshakes, and carrying each sum.
- `site_ends` is a site's side of the greeting, and of the run's end.
"""
