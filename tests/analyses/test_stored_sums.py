"""From the same sums, every machine and every release must work out the same questions."""

import json
from pathlib import Path

import numpy as np
import pytest

from secagg._study.description import Description
from secagg._study.statistics.analyses import Analyses
from secagg._study.statistics.chain import digest_of_given

STORED = Path(__file__).parents[1] / "fixtures/v3/study/analyses.json"


def test_stored_sums_lead_to_the_stored_questions_and_results():
    stored = json.loads(STORED.read_text())
    chain = Analyses(Description.parse(stored["file"])).chain()
    state = chain.first
    for each in stored["sums"]:
        question = chain.next(state)
        assert (question.size, digest_of_given(question).hex()) == (
            len(each["totals"]),
            each["given"],
        )
        state = chain.after(state, {"totals": np.array(each["totals"])})
    assert state.digest.hex() == stored["state"]
    assert chain.next(state).tables["hazard"]["estimate"].tolist() == pytest.approx(
        stored["hazard"]
    )
