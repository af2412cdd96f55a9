"""Every scheme, by name."""

SCHEMES = ("lom", "jl")  # a position is its code in a session
