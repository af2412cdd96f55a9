"""What the server must send each site, so that it holds the study's current state.

A site that holds the state before it gets the patch of the sum between the two. Any other gets the
whole, with another site's signature. The server's word counts for nothing at a site, so a state
that no site has signed is lost once the keys that check its patch are gone.
"""

from collections.abc import Mapping

from .._base.errors import PeerError
from .._parties.steps import NoReply
from .._protocol.identity import has_signed
from .._protocol.session import Terms
from .messages import PinnedReply, StateUpdate
from .state import StudyState, statement


class StateFeed:
    """For one session of one `stage` of a study.

    Attributes:
        has_state: whether `publish` has been called. Until then, sites are only asked for theirs.
        state: the current one.
    """

    state: StudyState

    def __init__(self, terms: Terms, stage: str) -> None:
        self._stage = stage
        self._terms, self._keys = terms, {node.name: node for node in terms.nodes}
        self._held: dict[str, PinnedReply] = {}  # each site's last word, without its answer
        self._stored: Mapping[str, bytes] = {}
        self._patch = StateUpdate()
        self._needs_signature = True
        self._whole: bytes | None = None
        self._need_whole: set[str] = set()
        self.has_state = False

    def publish(
        self,
        state: StudyState,
        *,
        needs_signature: bool,
        patch: StateUpdate | None = None,
        signatures: Mapping[str, bytes] | None = None,
    ) -> None:
        """`patch` leads to it from the last state. `signatures` are those of an earlier session."""
        self._before = self.state.digest if patch else None
        self.state, self._needs_signature, self._whole = state, needs_signature, None
        self._patch, self._stored = patch or StateUpdate(), signatures or {}
        self.has_state, self._need_whole = True, set()

    def note(self, name: str, reply: PinnedReply) -> None:
        said = statement(self._terms, self._stage, reply.state)
        if reply.state and not has_signed(self._keys[name], reply.signature, said):
            raise PeerError("the site has not signed the state that its reply names")
        self._held[name] = PinnedReply(reply.step, reply.state, reply.signature)
        if self.has_state and not self.holds(name):  # If it got the patch, it could not use it.
            self._need_whole.add(name)

    def holds(self, name: str) -> bool:
        return name in self._held and self._held[name].state == self.state.digest

    def signatures(self, digest: bytes) -> dict[str, bytes]:
        """Those of the sites that hold that state, by name."""
        found = {name: held.signature for name, held in self._held.items() if held.state == digest}
        is_current = self.has_state and digest == self.state.digest
        return {**self._stored, **found} if is_current else found

    def out_of_reach(self, name: str) -> NoReply | None:
        """A site never goes back, so one that is elsewhere on the chain must wait."""
        held = self._held.get(name)
        if held is None or not held.state or self.holds(name) or held.step < self.state.step:
            return None
        reason = (
            f"it has reached step {held.step} of this study in another run, and the server is at "
            f"step {self.state.step}. Go on in that run's folder or, to start afresh, agree on new "
            "terms with another title"
        )
        # A site that has taken a try which the server gave up is never more than a step ahead.
        return NoReply(reason, for_good=held.step > self.state.step + 1)

    def update_for(self, name: str) -> StateUpdate:
        """Nothing goes to a site that has yet to say what it holds."""
        if name not in self._held or self.holds(name) or self.out_of_reach(name):
            return StateUpdate()
        if name not in self._need_whole and self._held[name].state == self._before:
            return self._patch
        signatures = self.signatures(self.state.digest)
        signer = next((other for other in signatures if other != name), "")
        if self._needs_signature and not signer:
            return StateUpdate()
        self._whole = self._whole or self.state.to_bytes()
        return StateUpdate(whole=self._whole, signer=signer, signature=signatures.get(signer, b""))
