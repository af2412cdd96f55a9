"""The two parties of a run: one site and one server, under every runtime. No torch is loaded here.

A site's side, from the bottom up:

- `responder` admits a request, protects an update, answers follow-ups and records failures.
  Training nodes and the command line use it directly.
- `abandoned` lets a runtime tell it that the server has given a request up.
- `site_steps` does so for the parcels of `steps`, which the Flower and NVFlare adapters carry.
- `held_model` keeps the last model on disk, and applies patches to it.
- `checked_mean` checks those that are sums, and tells the operator of any other model.
- `site` is the public `Site`, which carries the same parcels as bytes.

The server's side:

- `attendance` greets sites, chooses among those that are there, and knows when to stop. Studies use
  it directly.
- `keying` knows when they need a handshake. Studies use it directly too.
- `model_feed` knows which model each site holds, and makes the patches.
- `coordinator` and `open_round` run rounds in parcels, for the adapters.
- `server` is the public `Server`.
"""
