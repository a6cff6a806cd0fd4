"""Which of the admin port's routes need the token."""

from yarl import URL

from tests.support import as_tenant

OPEN = ["/", "/metrics", "/livez", "/readyz", "/status.json", "/doctor.json", "/v1/schemas",
        "/v1/inline-schemas", "/v1/quarantine"]  # fmt: skip
CLOSED = ["/v1/prefixes", "/v1/prefixes/", "/v1/prefixes/a", "/v1/prefixes/a/1", "/v1/export",
          "/v1/%70refixes", "/v1/prefixes%2Fa", "/v1/a-later-route", "/workers"]  # fmt: skip


async def test_only_reads_of_the_listed_routes_work_without_the_token(bed, monkeypatch):
    monkeypatch.setattr("prometheus_client.ProcessCollector.collect", lambda _: [])  # reads files
    served, _ = await bed.fleet(admin_token="secret")

    async def statuses(paths, method="GET"):
        found = set()
        for path in paths:
            url = URL(served.admin.url + path, encoded=True)
            async with bed.session.request(method, url) as response:
                found.add(response.status)
        return found

    assert await statuses(OPEN) == {200}
    assert await statuses(CLOSED) == await statuses(CLOSED, "HEAD") == {401}
    assert await statuses(OPEN, "POST") == await statuses(OPEN, "DELETE") == {401}
    assert (await served.admin.get("/v1/prefixes", **as_tenant("secret"))).json == {"data": []}
