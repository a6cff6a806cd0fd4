"""`stoker dashboards push`"""

from argparse import Namespace

from stoker.errors import StokerError


def run(arguments: Namespace) -> None:
    if not (arguments.grafana_url or "").startswith(("http://", "https://")):
        arguments.parser.error("--grafana-url is required, in the form https://HOST")
    try:
        from stoker_dashboards.upload import upload
    except ImportError:
        raise StokerError(
            "this needs the extra: pip install '.[grafana]' in Stoker's folder"
        ) from None
    for line in upload(arguments.grafana_url, arguments.grafana_token, arguments.folder):
        print(line)
