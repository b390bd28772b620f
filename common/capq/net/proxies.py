"""Forward proxies between capq and a replica. The broker's probes and the frontends resolve them alike."""

from __future__ import annotations

from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

FROM_ENVIRONMENT = "environment"


def proxy_setting(text: str) -> str:
    """Normalises a `proxy` setting. The ValueError omits the text, which may hold a password."""
    text = text.strip()
    if text == FROM_ENVIRONMENT:
        return text
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme == "http" and parts.hostname and parts.port != 0 and text.isascii():
            return f"http://{parts.netloc}"
    except ValueError:
        pass
    raise ValueError(f"expected a URL such as http://proxy:3128, or `{FROM_ENVIRONMENT}`")


def proxy_for(url: str, setting: str) -> str:
    """Returns the URL of the proxy to use for `url`, or an empty string for a direct connection."""
    if setting != FROM_ENVIRONMENT:
        return setting
    parts, proxies = urlsplit(url), getproxies_environment()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass_environment(parts.netloc, proxies):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"
