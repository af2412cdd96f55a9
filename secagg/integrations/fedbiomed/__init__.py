"""Fed-BioMed 6.4's crypters on libsecagg: its signatures, and exactly its integers on the wire.

The format's weaknesses come with it; see docs/guides/fedbiomed.md. New federations should use
`Session`.
"""

from ._guards import FedBioMedWarning
from ._install import install
from ._jl import SecaggCrypter
from ._lom import SecaggLomCrypter

__all__ = ["FedBioMedWarning", "SecaggCrypter", "SecaggLomCrypter", "install"]
