"""Putting our crypters' methods in place of Fed-BioMed's."""

from ..._base.errors import UsageError
from ._jl import SecaggCrypter
from ._lom import SecaggLomCrypter


def install() -> None:
    """Make Fed-BioMed encrypt and aggregate with libsecagg, from now on, in this process.

    Its classes change in place, so names imported and crypters made earlier switch too.
    """
    try:
        import fedbiomed
        from fedbiomed.common import secagg as theirs
    except ImportError as error:
        raise UsageError(
            f'cannot import Fed-BioMed ({error}); run: pip install "fedbiomed~=6.4.1"'
        ) from error
    if not fedbiomed.__version__.lstrip("v").startswith("6.4."):
        raise UsageError(
            f"these crypters write the format of Fed-BioMed 6.4, and {fedbiomed.__version__} may "
            "differ; keep its own crypters, or use 6.4"
        )
    theirs.SecaggCrypter.encrypt = SecaggCrypter.encrypt
    theirs.SecaggCrypter.aggregate = SecaggCrypter.aggregate
    theirs.SecaggLomCrypter.encrypt = SecaggLomCrypter.encrypt
    theirs.SecaggLomCrypter.aggregate = SecaggLomCrypter.aggregate
    # The only state that those methods read.
    theirs.SecaggLomCrypter._nonce = property(lambda crypter: crypter._lom._prf._nonce)
