"""Pinned studies: one file says what is computed, and the sites work out each step themselves.

A study is a chain of states. Each follows from the last and one checked sum, by code that the
server and the sites share. So a request has nothing to tell a site, which only compares it with
the request that its own state calls for.

Without torch:

- `description` reads the file, and `study` is the public `Study`.
- `state` is one link of the chain. `messages` carry it, or the patch that leads to it.
- `record` is what a site keeps of a study, and `data_digest` notices that its data have changed.
- `site` is the public `PinnedSite`, and `state_feed` knows what the server must send to each.
- `progress` is what the server keeps, and `folder` carries messages as files.
- `refusals` is a site's list for its audit, and `logs` shows either party's progress.
- `tables/` checks a site's table against the declared columns, and makes a model's inputs of it.

Torch is needed by `tables/plans`, the built-in model, and by `training/`. Start there with
`course`, which both sides follow.
"""
