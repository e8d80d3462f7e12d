"""`s3://BUCKET/PATH`, wherever a folder may be named."""

import os
import re
from dataclasses import dataclass

from psenet.errors import ConfigError

#: A `Path` drops the second slash. A single letter is a drive on Windows.
_URL = re.compile(r"([a-z][a-z0-9+]+):[/\\]+(.*)", re.IGNORECASE | re.DOTALL)
_USER = re.compile(r"(?<=:/)(/?)\S*@")
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]*", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    bucket: str
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join(("s3:/", self.bucket, *self.parts))

    @property
    def parent(self) -> "Address":
        return Address(self.bucket, self.parts[:-1])


def is_url(location: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fsdecode(location))) and not os.path.exists(location)


def parse_address(location: str | os.PathLike[str]) -> Address | None:
    """None for a path."""
    text = os.fsdecode(location)
    match = _URL.match(text)
    if not (match and is_url(text)):
        return None
    shown = without_credentials(text)
    if match[1].lower() != "s3":
        raise ConfigError(
            f"{shown}: psenet reads and writes runs in folders, and at s3://BUCKET/PATH. "
            "For any other store that speaks S3, use s3:// and set AWS_ENDPOINT_URL."
        )
    bucket, _, path = match[2].replace(os.sep, "/").partition("/")
    if "@" in bucket or (":" in bucket and "@" in path):  # a secret key may have a slash
        raise ConfigError(
            f"{shown}: an address must not hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    parts = tuple(filter(None, path.split("/")))
    if not _BUCKET.fullmatch(bucket) or {".", ".."} & set(parts) or "?" in path or not path.isprintable():
        raise ConfigError(
            f"{shown.partition('?')[0]!r} is no s3://BUCKET/PATH. Give the bucket's name, and a path without .. or a "
            "query. A server's host and port go in AWS_ENDPOINT_URL."
        )
    return Address(bucket, parts)


def without_credentials(text: str) -> str:
    """Hides the user and the password of each URL in it."""
    return _USER.sub(r"\1***@", text)
