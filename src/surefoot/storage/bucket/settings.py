"""The settings that each cloud's own tools read, where obstore does not read them itself."""

import configparser
import json
import os
from datetime import timedelta
from typing import Any

from surefoot.runtime import waits

_RENEWED = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}
_READ_BY_OBSTORE = ("service_account", "authorized_user")


def for_scheme(scheme: str) -> dict[str, Any]:
    """Arguments for obstore's store. Raises `ValueError` for settings that cannot work."""
    return {"gs": _google, "s3": _aws, "az": _azure}[scheme]()


def _aws() -> dict[str, Any]:
    chosen = os.environ.get("AWS_PROFILE")
    name = chosen or "default"
    profile = _section("AWS_CONFIG_FILE", "config", f"profile {name}", name)
    profile |= _section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    settings: dict[str, Any] = {}
    if _deletes_in_bulk():  # Files go one at a time, and some providers lack the call for several.
        settings["disable_bulk_delete"] = True
    if "region" in profile and not _any_set("AWS_REGION", "AWS_DEFAULT_REGION"):
        settings["region"] = profile["region"]
    if "endpoint_url" in profile and not _any_set(
        "AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"
    ):
        settings["endpoint"] = profile["endpoint_url"]
    if _any_set("AWS_ACCESS_KEY_ID") or (not chosen and _any_set("AWS_WEB_IDENTITY_TOKEN_FILE")):
        return settings
    if chosen and not profile:
        raise ValueError(f"AWS_PROFILE is {chosen!r}, and there is no such profile")
    if profile.keys() & _RENEWED:
        return settings | {"credential_provider": _renewing_credentials(name)}
    keys = ("access_key_id", "secret_access_key", "session_token")
    return settings | {key: profile[f"aws_{key}"] for key in keys if f"aws_{key}" in profile}


def _deletes_in_bulk() -> bool:
    """Whether this release of obstore knows the setting that turns that off."""
    import obstore.exceptions
    import obstore.store

    try:
        # With keys of its own, whatever the environment holds cannot fail it. It sends nothing.
        settings: Any = {"disable_bulk_delete": True, "access_key_id": "-"}
        obstore.store.S3Store("unused", secret_access_key="-", **settings)
    except obstore.exceptions.UnknownConfigurationKeyError:
        return False
    return True


def _any_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))


def _section(variable: str, file: str, *names: str) -> dict[str, str]:
    path = os.path.expanduser(os.environ.get(variable) or f"~/.aws/{file}")
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # Its words would quote a line, secret and all.
        raise ValueError(f"{path} does not parse") from None
    return next((dict(parser[name]) for name in names if name in parser), {})


def _renewing_credentials(profile: str) -> Any:
    try:
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise ValueError(f"the AWS profile {profile!r} needs `pip install boto3`") from None
    ttl = timedelta(seconds=waits.BUCKET_CREDENTIALS)
    return Boto3CredentialProvider(boto3.Session(profile_name=profile), ttl=ttl)


def _google() -> dict[str, Any]:
    """Workload identity federation and impersonation are left to Google's own library."""
    home = os.environ.get("APPDATA") if os.name == "nt" else os.path.expanduser("~/.config")
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.join(home or "", "gcloud")
    usual = os.path.join(folder, "application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual
    if _any_set(*(f"GOOGLE_SERVICE_ACCOUNT{end}" for end in ("", "_KEY", "_PATH"))):
        return {}
    try:
        with open(path, "rb") as file:
            kind = json.load(file)["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return {}  # obstore says what is wrong with it, if it is needed.
    if kind in _READ_BY_OBSTORE:
        is_moved = path == usual and _any_set("CLOUDSDK_CONFIG")  # obstore would not look there.
        return {"application_credentials": path} if is_moved else {}
    try:
        import google.auth.transport.requests
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        needs = "`pip install google-auth requests`"
        raise ValueError(f"the credentials in {path}, of type {kind!r}, need {needs}") from None
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    credentials, _ = google.auth.default(scopes)  # It finds the same file.
    return {"credential_provider": GoogleCredentialProvider(credentials)}


def _azure() -> dict[str, Any]:
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    given = {k.strip().lower(): v for k, _, v in (part.partition("=") for part in text.split(";"))}
    settings = {
        "account_name": given.get("accountname") or os.environ.get("AZURE_STORAGE_ACCOUNT"),
        "account_key": given.get("accountkey") or os.environ.get("AZURE_STORAGE_KEY"),
        "sas_key": given.get("sharedaccesssignature"),
        "endpoint": given.get("blobendpoint"),
    }
    if not settings["endpoint"] and settings["account_name"] and "endpointsuffix" in given:
        settings["endpoint"] = f"https://{settings['account_name']}.blob.{given['endpointsuffix']}"
    if not (settings["account_name"] or _any_set("AZURE_STORAGE_ACCOUNT_NAME")):
        # With a token and an endpoint the name is never used, but obstore asks for one.
        if not (settings["sas_key"] and settings["endpoint"]):
            raise ValueError("no storage account is named")
        settings["account_name"] = "unnamed"
    return {key: value for key, value in settings.items() if value}
