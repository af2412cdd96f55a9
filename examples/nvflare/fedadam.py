"""FedAdam on the server, with downloads as small as the uploads.

Use it as `SecaggRecipe(controller=FedAdam, bits=16, ...)`. It takes a model of NumPy arrays, which
is how NVFlare's server holds one unless the job sets `server_expected_format`. Its models
are no sums, so the sites warn that they cannot check them.
"""

import numpy as np

from secagg import apply_patch, make_patch
from secagg.integrations.nvflare import SecaggController

BITS = 16  # as in the recipe
RATE, BETA_1, BETA_2, TAU = 0.01, 0.9, 0.99, 1e-3


def is_parameter(name, values):
    """Buffers take the sites' mean, since a step could take a variance below zero."""
    return values.dtype.kind == "f" and not name.endswith(("running_mean", "running_var"))


class FedAdam(SecaggController):
    def run(self):
        self.unrounded, self.momentum, self.squares = {}, {}, {}
        super().run()

    def update_model(self, model, aggr_result):
        # With `bits`, the result holds the mean of the weights, also if scripts send differences.
        mean = aggr_result.params
        sent = {name: each for name, each in model.params.items() if is_parameter(name, each)}
        for name, values in sent.items():
            change = mean[name] - values
            self.momentum[name] = BETA_1 * self.momentum.get(name, 0) + (1 - BETA_1) * change
            self.squares[name] = BETA_2 * self.squares.get(name, 0) + (1 - BETA_2) * change**2
            step = RATE * self.momentum[name] / (np.sqrt(self.squares[name]) + TAU)
            self.unrounded[name] = self.unrounded.get(name, values) + step
        rounded = apply_patch(make_patch(self.unrounded, base=sent, bits=BITS), base=sent)
        aggr_result.params = {**mean, **rounded}
        return super().update_model(model, aggr_result)
