"""The image that the Dockerfile builds, as every pod of a release but Redis."""

import pytest

from tests.cluster.release import SIMULATED, Release, gpus
from tests.cluster.support import ROOT, condition, run
from tests.conftest import unavailable
from tests.support import chat

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
ARCHIVE = ROOT / "build/dockerfile/stoker.tar"


async def test_the_dockerfiles_image_routes_warms_and_passes_helm_test(
    bed, space, engine_dir, tmp_path
):
    if not ARCHIVE.exists():
        unavailable("scripts/cluster/build_image.sh has not built the image")
    await run("bash", ROOT / "scripts/cluster/bed.sh", "load", ARCHIVE)
    await gpus(1)
    image = {"image": {"repository": "stoker", "tag": "dockerfile", "pullPolicy": "Never"}}
    declared = {"schemas": [{"name": "answer", "version": 1, "text": "type: object"}]}
    values = image | {"pools": {"default": SIMULATED | image}, "registry": declared}
    release = Release(space, values | {"router": {"replicas": 1}, "operator": {"replicas": 1}})
    await release.provide_volumes(engine_dir / "model", tmp_path)
    await release.install()

    assert "answers from its cache" in await release.helm("test", "stoker", "--logs")
    (engine,) = await release.pods("engine")
    assert "grammars: 1" in condition(engine, "stoker.dev/warm")["message"]
    client = await release.client(bed)
    assert (await client.post(chat())).status == 200
    assert (await client.get("/v1/schemas/answer/1")).json["schema"] == {"type": "object"}
    admin = await release.client(bed, "stoker-admin", 29000, "admin-token")
    assert b"<title>Stoker" in (await admin.get("/")).body
    await release.helm("uninstall", "stoker", "--wait")
