"""The SchemaRegistry resource."""

import pytest

from stoker_operator.resource import Selector


@pytest.mark.parametrize(
    ("operator", "expected"),
    [("In", "a"), ("NotIn", "b-"), ("Exists", "ab"), ("DoesNotExist", "-")],
)
def test_selectors_mean_what_they_do_in_kubernetes(operator, expected):
    selector = Selector(match_expressions=[{"key": "k", "operator": operator, "values": ["a"]}])
    matched = [v for v in "ab-" if selector.matches({} if v == "-" else {"k": v})]
    assert "".join(matched) == expected
