"""How to reach a bucket, from the environment and AWS's own files."""

from __future__ import annotations

import configparser
import os

from visionmill._runtime.errors import UsageError

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_OTHER_ENDPOINTS = {
    "gs": ("base_url", "GOOGLE_BASE_URL"),
    "az": ("endpoint", "AZURE_STORAGE_ENDPOINT"),
}


def connection_settings(address: str) -> dict[str, str]:
    """Keywords for obstore's store. No request is made."""
    if address[:2] in _OTHER_ENDPOINTS:  # obstore reads the rest from the environment itself
        keyword, variable = _OTHER_ENDPOINTS[address[:2]]
        endpoint = _checked(os.environ.get(variable, "").strip(), variable, address)
        return {keyword: endpoint} if endpoint else {}
    profile = _profile()
    endpoint = _variable("ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT")
    endpoint = _checked(endpoint or profile.get("endpoint_url", ""), "AWS_ENDPOINT_URL", address)
    region = _variable("REGION", "DEFAULT_REGION") or profile.get("region") or "us-east-1"
    settings = {"endpoint": endpoint, "region": region, **_keys(profile, address)}
    return {name: value for name, value in settings.items() if value}


def _checked(endpoint: str, variable: str, address: str) -> str:
    if endpoint and (not endpoint.startswith(("http://", "https://")) or {*endpoint} & {*"@?"}):
        cause = "the endpoint must start with https:// or http://, and hold no password"
        raise UsageError(f"{cause}; mend {variable}", file=address)
    return endpoint.rstrip("/")


def _keys(profile: dict[str, str], address: str) -> dict[str, str]:
    """Empty where the client needs none, or gets them from the role that it runs under."""
    if _is_true("SKIP_SIGNATURE"):
        return {}
    keys = {name: _variable(name.upper()) for name in _KEYS}
    if not (keys["access_key_id"] or keys["secret_access_key"]):
        if _variable("WEB_IDENTITY_TOKEN_FILE") and _variable("ROLE_ARN"):
            return {}
        keys = {name: profile.get(f"aws_{name}", "") for name in _KEYS}
    if keys["access_key_id"] and keys["secret_access_key"]:
        if all(value.isascii() and value.isprintable() for value in keys.values()):
            return keys
        cause = "the credentials hold a character that no key has"
    elif keys["access_key_id"] or keys["secret_access_key"]:
        cause = "only half of the credentials are there"
    elif name := _variable("PROFILE"):
        cause = f"the profile '{name}' holds no keys"
    elif _variable("CONTAINER_CREDENTIALS_RELATIVE_URI") or (
        _variable("CONTAINER_CREDENTIALS_FULL_URI")
        and _variable("CONTAINER_AUTHORIZATION_TOKEN_FILE")
    ):
        return {}
    elif _is_true("EC2_METADATA_DISABLED"):  # the client does not know this variable
        cause = "there are no credentials"
    else:
        return {}
    advice = (
        "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a "
        "public bucket"
    )
    raise UsageError(f"{cause}; {advice}", file=address, kind="no-credentials")


def _profile() -> dict[str, str]:
    name, found = _variable("PROFILE") or "default", dict[str, str]()
    for path, section in (
        (_variable("CONFIG_FILE") or "~/.aws/config", f"profile {name}"),
        (_variable("SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name),
    ):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(os.path.expanduser(path), encoding="utf-8")
        except (configparser.Error, UnicodeError):  # its message would quote the line
            raise UsageError("this is not a valid AWS settings file; mend it", file=path) from None
        for each in (name, section):
            found.update(parser[each] if parser.has_section(each) else {})
    return found


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"AWS_{name}", "").strip() for name in names)), "")


def _is_true(name: str) -> bool:
    return _variable(name).lower() in ("true", "1")
