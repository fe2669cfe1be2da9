"""A backend that has only a description and an engine is checked and reported like the others."""

import pytest

from shardbench.backends.registry import BACKENDS
from tests.conftest import SMALL, assert_losses_agree, by_case
from tests.toy_backend.description import Toy


def test_a_toy_backend_is_checked_against_its_peers_and_refused_what_it_lacks(cpu, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", Toy())
    result = cpu(
        model=SMALL, backends=["toy", "ddp"], vary={"offload": ["none", "all"]}, hook={"name": "add_toy_backend"}
    )
    assert_losses_agree(result, within=2e-3)
    rows = by_case(result)
    assert rows["toy offload=none"]["first_grad_norm"] == pytest.approx(
        rows["ddp offload=none"]["first_grad_norm"], rel=0.01
    )
    assert rows["toy offload=all"]["reason"] == "toy has no offload."
    assert "Checked: settings read back as asked" in " ".join(repr(result).split())
