"""Every text architecture is right, or is refused, as the manual's table says."""

import pytest

from tests.engine import architectures

DOCUMENTED = architectures.documented()


def test_the_table_has_every_architecture():
    assert {kind: row[0] for kind, row in DOCUMENTED.items()} == architectures.all_of()


@pytest.mark.full
@pytest.mark.parametrize("kind", DOCUMENTED)
def test_an_architecture(tmp_path, kind):
    assert architectures.judge(kind, tmp_path) == DOCUMENTED[kind][1:]
