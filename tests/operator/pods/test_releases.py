import json

import pytest
from msgspec.structs import replace

from stoker.kube.pods import read_pod
from stoker.registry.records import EMPTY
from stoker_operator.pods.releases import is_left_behind, release_of_resource, releases_of_pod
from stoker_operator.resource import SchemaRegistry, Status

INSTALLED = ["old", "new"]
RELEASE, ENGINE_OF = "stoker.dev/release", "stoker.dev/engine-of"
INSTANCE = "app.kubernetes.io/instance"
APP = {"app": "mine"}


def resource(labels, selector):
    document = {"metadata": {"name": "a", "labels": labels}}
    return SchemaRegistry.model_validate(
        document | {"spec": {"selector": {"matchLabels": selector}}}
    )


@pytest.mark.parametrize(
    ("labels", "selector", "release"),
    [
        ({}, APP, "old"),
        ({}, {ENGINE_OF: "new"}, "new"),
        ({INSTANCE: "new"}, APP, "new"),
        ({INSTANCE: "a-team's-own-chart"}, {ENGINE_OF: "never-installed"}, "old"),
        ({RELEASE: "new"}, {ENGINE_OF: "old"}, "new"),
        ({RELEASE: "not-yet-installed"}, APP, "not-yet-installed"),
    ],
)
def test_a_resource_belongs_to_the_release_that_it_names_or_else_the_oldest(
    labels, selector, release
):
    assert release_of_resource(resource(labels, selector), INSTALLED) == release


@pytest.mark.parametrize(
    ("labels", "releases"),
    [(APP | {ENGINE_OF: "old"}, {"old"}), (APP, {"new"}), ({"app": "unselected"}, {"old"})],
)
def test_a_pod_belongs_to_the_release_that_it_names_or_that_selects_it(labels, releases):
    pod = read_pod(json.dumps({"metadata": {"name": "a", "labels": labels}}))
    assert releases_of_pod(pod, [resource({RELEASE: "new"}, APP)], INSTALLED) == releases


def test_what_an_uninstalled_release_has_stored_passes_to_no_other():
    new = resource({}, {ENGINE_OF: "gone"})
    stored = new.model_copy(update={"status": Status(digests={"schemas/a@1": "sha256:0"})})
    assert is_left_behind(stored, INSTALLED, {})
    assert not is_left_behind(new, INSTALLED, {})
    assert not is_left_behind(stored, INSTALLED, {"schemas/a": replace(EMPTY, owner=new.owner)})
