"""A node's check that a patch is the sum of a round, and nothing else.

The tags prove the words. How words become values is not taken from the patch either: the node works
that out from the signed request and the checked sizes, as the aggregator did. It then refuses a
patch that says anything else, so `apply_patch` makes the same model of it as this check does.
"""

from collections.abc import Mapping
from typing import Any

from .._base.checks import quoted
from .._base.errors import PeerError, UsageError
from .._protocol.graph import Graph
from .._protocol.proof import Proof
from .._protocol.request import Request
from .._protocol.session import Session, roster_of
from .._protocol.sum_tags import altered, has_sum_tags
from .._protocol.upload import UploadFormat, upload_format
from .._values import tensors, tree
from .._values.base import Base, Snapshot
from .._values.decoder import Decoder
from .._values.patch import Patch, TensorSink, another_base
from .._values.result import Result, ResultForm, SumFacts, entries_of
from .._values.tensors import TensorInfo
from .._values.tree import AUX_PREFIX
from .node_file import NodeFile
from .run_keys import group_key_for


def verify(file: NodeFile, patch: Patch, base: Any, each: TensorSink | None = None) -> Result:
    """`base` may be a `Snapshot`. The result's tensors are then NumPy arrays, by name."""
    session = file.session
    _check_checkable(session, patch)
    proof = Proof(patch, session)
    request, group_key = proof.request, group_key_for(file, proof.request)
    upload = _checked_format(session, request, proof.counted)
    start = _checked_base(request, base)
    form = _form(request, base, has_aux=proof.has_aux)

    sums, second = proof.check(group_key)
    nodes = roster_of(session).names(proof.counted)
    sent = upload.size + (second.format.size if second else 0)
    facts = SumFacts(request.round, request.tag, request.digest, nodes, sent)
    result = Result(Decoder(sums, start, len(nodes)), form, facts, each, advise=False)
    if not patch.lists_exactly(request.base_digest, entries_of(result)):
        raise altered("its tensors' names, shapes or steps")
    return result


def _check_checkable(session: Session, patch: Patch) -> None:
    if not session.handshake:
        raise PeerError("only sums under a handshake can be checked; agree on terms with one")
    if not has_sum_tags(session):
        raise PeerError(
            f"{session.scheme} sums are off by a rounding error, so they cannot be checked; agree "
            "on terms with another scheme, or use apply_patch"
        )
    if not patch.has_proof:
        raise PeerError(
            "this patch is no round's sum, so it cannot be checked. Only Collector.patch makes one "
            "that can be; use apply_patch for any other, if you trust its maker"
        )


def _checked_format(session: Session, request: Request, counted: tuple[int, ...]) -> UploadFormat:
    """That of the round's uploads, if the terms allow its request and its list of nodes."""
    try:
        graph = Graph(session, request.cohort)
        upload = upload_format(session, request, graph)
    except UsageError as error:
        raise PeerError(f"this patch's request breaks the session's policy: {error}") from None
    try:
        graph.check_counted(counted)
    except PeerError:
        raise PeerError(
            "this patch sums a list of nodes that the terms do not allow; do not use it, and check "
            "the aggregator"
        ) from None
    return upload


def _checked_base(request: Request, base: Any) -> Base:
    start = Base.of(base if request.base_digest else None)
    if start.digest != request.base_digest:
        raise another_base()
    if mismatch := start.mismatch(request.layout.declared):
        raise PeerError(f"this patch's request does not fit its own base: {mismatch}")
    return start


def _form(request: Request, base: Any, *, has_aux: bool) -> ResultForm:
    """The model goes into the containers of the node's own base. Aux vars come by name."""
    layout = request.layout
    if isinstance(base, Snapshot):
        infos = {name: info._replace(library="numpy") for name, info in base.infos.items()}
        outline = _flat_outline({name: name for name in infos})
    else:
        leaves, outline = tree.flatten(base, by_field=layout.changes is not None)
        infos = {name: tensors.describe(name, leaf) for name, leaf in leaves.items()}
    _check_fits(request, infos, has_aux=has_aux)
    others = [name for name in layout.encodings if name not in infos]
    aux = {name.removeprefix(AUX_PREFIX): name for name in others}
    libraries = dict.fromkeys(others, "numpy") | {name: i.library for name, i in infos.items()}
    return ResultForm(outline, _flat_outline(aux) if aux and has_aux else None, libraries)


def _check_fits(request: Request, infos: Mapping[str, TensorInfo], *, has_aux: bool) -> None:
    in_round = {
        name: (each.dtype, each.shape)
        for name, each in request.layout.encodings.items()
        if not name.startswith(AUX_PREFIX) or (has_aux and name in infos)
    }
    in_base = {name: info[:2] for name, info in infos.items()}
    if odd := [name for name in in_round | in_base if in_round.get(name) != in_base.get(name)]:
        raise PeerError(
            f"this patch and the base differ in {quoted(odd, 3)}; pass the model that the round "
            "started from or, if it had no base, one that is like its result"
        )
    for name in infos:
        if (first := request.layout.encodings[name].tied_to) and first not in infos:
            raise PeerError(f"this patch's request ties {name!r} to {first!r}, which is an aux var")


def _flat_outline(names: Mapping[str, str]) -> tree.Outline:
    """Of a dict with these keys, each of which holds the named tensor."""
    return ["dict", [[key, ["leaf", name]] for key, name in names.items()]]
