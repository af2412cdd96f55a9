"""DP-SGD: one clipped gradient for each row, and the checks that keep rows apart."""
