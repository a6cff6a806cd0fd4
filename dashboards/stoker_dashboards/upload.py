"""Upload the dashboards to a Grafana."""

from collections.abc import Iterator

from grafana_client import GrafanaApi
from grafana_client.client import GrafanaException

from stoker.errors import StokerError, first_line
from stoker_dashboards.build import dashboards


def upload(url: str, token: str | None, title: str) -> Iterator[str]:
    """Yields a line for each. Earlier uploads are replaced."""
    try:
        # The client adds "api" to a path without a slash between them.
        grafana = GrafanaApi.from_url(url.rstrip("/") + "/", token, timeout=30)
        with grafana.client.s:
            found = (each for each in grafana.folder.get_all_folders() if each["title"] == title)
            folder = next(found, None) or grafana.folder.create_folder(title)
            for dashboard in dashboards().values():
                saved = grafana.dashboard.update_dashboard(
                    {"dashboard": dashboard, "folderUid": folder["uid"], "overwrite": True}
                )
                yield f"{dashboard['title']}: {saved['url']}"
    except GrafanaException as error:
        advice = "; check --grafana-token" if error.status_code in (401, 403) else ""
        raise StokerError(f"Grafana refuses: {first_line(error)[:200]}{advice}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        # The URL may hold a password, and the library's message quotes it.
        raise StokerError(f"no Grafana answers at that URL ({type(error).__name__})") from None
