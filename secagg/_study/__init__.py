"""Pinned studies: one file says what is computed, and the sites work out each step themselves.

A study has up to three stages, in this order: its analyses, its training, and the calibration of a
trained classifier. Each stage is a chain of states. A state follows from the last and one checked
sum, by code that the server and the sites share. So a request has nothing to tell a site, which
only compares it with the request that its own state calls for.

- `description` reads the file. `study` is the public `Study`, and `agreed` the same from terms.
- `state` is one link of a chain. `messages` carry it, or the patch that leads to it.
- `words` and `consent` are for `secagg accept`, and `record` is what a site keeps of a study.
- `site` is the public `PinnedSite`. Its `worker` hands each message to a `site_stage`.
- `server` runs the stages, over a `link` to real sites or in a `rehearsal`. `state_feed` knows what
  to send each site, `progress` is what the server keeps, and `report/` writes what it has found.
- `folder` carries messages as files.
- `tables/` checks a site's table against the declared columns, and makes a model's inputs of it.
- `statistics/` has the analyses and the calibration, and `training/` the rounds of training.

Torch is needed only by `training/`, and by `plans` and `predictor` in `tables/`.
"""
