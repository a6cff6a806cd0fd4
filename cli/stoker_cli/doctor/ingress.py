"""Does a stream reach a client as it is written?"""

from time import monotonic

import httpx2

from stoker.errors import StokerError
from stoker.runtime.checks import Check, Level

# The router takes 0.6 s over its events.
_TOGETHER_SECONDS = 0.15
_UNBUFFER = (
    "Turn response buffering and compression off for this host: "
    "`proxy_buffering off` in nginx, and no buffering middleware in Traefik."
)


def check_ingress(base_url: str, key: str | None) -> Check:
    if not base_url.startswith(("http://", "https://")) or "@" in base_url:
        raise StokerError("--base-url has the form http://HOST:PORT")
    url = base_url.rstrip("/").removesuffix("/v1")

    def failed(finding: str, fix: str) -> Check:
        return Check(Level.ERROR, "ingress", url, finding, fix)

    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx2.stream("GET", f"{url}/health/stream", headers=headers, timeout=15) as response:
            if response.status_code == 401:
                return failed("refuses the key", "Give a client's key as --client-key.")
            lines = response.iter_lines() if response.is_success else ()
            arrivals = [monotonic() for line in lines if line.startswith("data:")]
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        fix = "Check the name, the certificate, and that the ingress leads to the client port."
        return failed(f"is unreachable ({type(error).__name__})", fix)
    if len(arrivals) < 2:
        finding = f"answered {response.status_code} without the router's stream"
        return failed(finding, "Send every path to the routers' client port.")
    if arrivals[-1] - arrivals[0] < _TOGETHER_SECONDS:
        return failed("buffers streams, so tokens come late and together", _UNBUFFER)
    return Check(Level.OK, "ingress", url, "passes a stream on as it comes")
