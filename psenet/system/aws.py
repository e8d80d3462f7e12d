"""Where S3 is, and who we are there. The client reads the `AWS_*` variables itself, but not the files in `~/.aws`."""

import configparser
import os
from typing import Any

from psenet.errors import ConfigError

#: With any of these, the client has credentials or knows where to get them.
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
#: A profile with one of these gets its keys by a login or a program.
_INDIRECT = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")


def client_settings() -> dict[str, Any]:
    """The variables win over the profile, as in the AWS CLI."""
    name = os.environ.get("AWS_PROFILE") or "default"
    profile = _read_profile(name)
    settings = {
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT") or profile.get("endpoint_url"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
    }
    endpoint = settings["endpoint"]
    if endpoint and (not endpoint.startswith(("http://", "https://")) or "@" in endpoint):
        raise ConfigError("AWS_ENDPOINT_URL must be http://HOST:PORT or https://HOST:PORT, with no user or password.")
    if bool(_variable("AWS_ACCESS_KEY_ID")) != bool(_variable("AWS_SECRET_ACCESS_KEY")):
        raise ConfigError("Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both.")
    if not _variable(*_CREDENTIALS):
        settings |= _keys_of(name, profile)
    return {key: value for key, value in settings.items() if value}


def _keys_of(name: str, profile: dict[str, str]) -> dict[str, str | None]:
    """With none, the client asks for the role of the EC2 machine that it runs on."""
    if any(key in profile for key in _INDIRECT):
        raise ConfigError(
            f"The AWS profile {name} gets its keys from a login, a role or a program, which psenet does not do. "
            'Put them into the environment first: eval "$(aws configure export-credentials --format env)"'
        )
    if "aws_access_key_id" in profile and "aws_secret_access_key" in profile:
        return {key: profile.get(f"aws_{key}") for key in ("access_key_id", "secret_access_key", "session_token")}
    if _variable("AWS_PROFILE"):
        raise ConfigError(f"AWS_PROFILE is {name}, and ~/.aws has no keys for it. Run `aws configure`, or unset it.")
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise ConfigError("There are no credentials for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    return {}


def _read_profile(name: str) -> dict[str, str]:
    in_config = name if name == "default" else f"profile {name}"
    config = _read_section(_variable("AWS_CONFIG_FILE") or "~/.aws/config", in_config)
    return config | _read_section(_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)


def _read_section(path: str, section: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # its text would quote a line, which may be a key
        raise ConfigError(f"{path} is not made of [PROFILE] and NAME = VALUE lines. Repair it.") from None
    return dict(parser[section]) if section in parser else {}


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
