import pytest

from stoker.runtime.yaml_text import YamlError, documents


def test_values_are_those_of_yaml_1_2_and_names_stay_text():
    text = "on: [no, 1e3, 2024-01-01, 012, -7, null]\n7: TRUE\n---\n---\n[]"
    assert documents(text) == [{"on": ["no", 1e3, "2024-01-01", "012", -7, None], "7": True}, []]


def test_aliases_and_merges_are_written_out():
    (found,) = documents("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a")
    assert found == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}


@pytest.mark.parametrize("form", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_aliases_that_multiply_are_refused_before_they_are_written_out(form):
    lines = [f"a{n + 1}: &a{n + 1} {form.format(n)}" for n in range(60)]
    with pytest.raises(YamlError, match="too many values"):
        documents("\n".join(["a0: &a0 {x: 1}", *lines]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nSECRET: [", "not valid YAML at line 3"),
        ("a: 1\na: SECRET", "line 2: this mapping has one name twice"),
        ("a: &SECRET [*SECRET]", "line 1: this alias"),
        ("a: !SECRET b", "line 1: an anchor, a tag"),
        ("a: !!int SECRET", "does not fit its tag"),
        ("a: {{ SECRET }}", "line 1: a name must be text"),
        ("a: SECRET\0", "control character"),
    ],
)
def test_an_error_names_its_cause_and_quotes_nothing(text, cause):
    with pytest.raises(YamlError, match=cause) as refusal:
        documents(text)
    assert "SECRET" not in str(refusal.value)
