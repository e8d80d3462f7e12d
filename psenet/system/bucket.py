"""The objects under one address. Each call is one try, and its errors are ours.

The client's errors quote the server, which may quote a key or a token. So only their codes are ever passed on.
"""

import contextlib
import errno
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, BinaryIO

from psenet.errors import ConfigError, StorageError
from psenet.system.addresses import Address
from psenet.system.aws import client_settings

if TYPE_CHECKING:
    from obstore.store import S3Store

#: How long the server may be silent. That for a large body includes the time to send it.
TIMEOUT_SECONDS = 5
_LARGE_TIMEOUT_SECONDS = 120
_SMALL_BYTES = 2**17
_PARTS_AT_ONCE = 4

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")
_NETWORK = re.compile(r"Connection (?:refused|reset)|No route to host|is unreachable|dns error|TimedOut|Certificate")
_PLAIN_WORDS = {"TimedOut": "timed out", "dns error": "unknown host", "Certificate": "untrusted certificate"}


class Conflict(Exception):
    """An object is not what the request took it to be, or is gone."""


class Refusal(StorageError):
    """The server has answered with a no, which at the start of a command means wrong input."""


class Unsupported(Refusal):
    """The server does not understand the request."""


@dataclass(frozen=True)
class Entry:
    size: int
    #: It changes with the content.
    etag: str
    #: A Unix time, by the server's clock.
    modified: float


class Bucket:
    def __init__(self, address: Address) -> None:
        try:
            import obstore  # noqa: F401
        except ModuleNotFoundError:
            raise ConfigError(f'{address} needs the extra s3. Run `pip install ".[s3]"` in a clone.') from None
        self.address = address
        self._prefix = "".join(f"{part}/" for part in address.parts)
        self._settings = client_settings()

    def entries(self) -> dict[str, Entry]:
        """By key. Some tools mark a folder with an empty object, which is left out."""
        with self._explaining():
            listed = self._client.list(self._prefix or None, chunk_size=1000).collect()
        found = {meta["path"][len(self._prefix) :]: _entry(meta) for meta in listed}
        folders = {key[:end] for key in found for end, character in enumerate(key) if character == "/"}
        return {key: entry for key, entry in found.items() if key and key not in folders}

    def entry(self, key: str) -> Entry | None:
        with contextlib.suppress(Conflict), self._explaining():
            return _entry(self._client.head(self._prefix + key))
        return None

    def read(self, key: str) -> tuple[bytes, Entry] | None:
        with contextlib.suppress(Conflict), self._explaining():
            result = self._client.get(self._prefix + key)
            entry = _entry(result.meta)
            return bytes(result.bytes()), entry
        return None

    def download(self, key: str, file: BinaryIO) -> Entry:
        with self._explaining():
            result = self._client.get(self._prefix + key)
            entry = _entry(result.meta)
            for block in result.stream(2**20):
                file.write(block)
        return entry

    def put(self, key: str, content: bytes, metadata: Mapping[str, str]) -> str:
        """Returns the new etag, as do the next two."""
        return self._put(key, content, metadata, "overwrite")

    def swap(self, key: str, content: bytes, metadata: Mapping[str, str], etag: str | None) -> str:
        """Raises `Conflict` unless the object has that etag, or for None does not exist."""
        return self._put(key, content, metadata, {"e_tag": etag} if etag else "create")

    def put_parts(self, key: str, parts: Iterable[bytes], part_bytes: int, metadata: Mapping[str, str]) -> str:
        with self._explaining():
            result = self._patient_client.put(
                self._prefix + key,
                parts,
                attributes=dict(metadata),
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )
        return result["e_tag"] or ""

    def copy(self, source: str, target: str) -> None:
        """Within the server."""
        with self._explaining():
            self._patient_client.copy(self._prefix + source, self._prefix + target)

    def delete(self, keys: Sequence[str]) -> None:
        with contextlib.suppress(Conflict), self._explaining():
            self._client.delete([self._prefix + key for key in keys])

    def _put(self, key: str, content: bytes, metadata: Mapping[str, str], mode: Any) -> str:
        with self._explaining():
            client = self._client if len(content) <= _SMALL_BYTES else self._patient_client
            result = client.put(self._prefix + key, content, attributes=dict(metadata), mode=mode, use_multipart=False)
        return result["e_tag"] or ""

    @functools.cached_property
    def _client(self) -> "S3Store":
        return self._connect(TIMEOUT_SECONDS)

    @functools.cached_property
    def _patient_client(self) -> "S3Store":
        return self._connect(_LARGE_TIMEOUT_SECONDS)

    def _connect(self, silence: float) -> "S3Store":
        """It never tries again by itself, since a writer must first ask whether it may still write."""
        from obstore.store import S3Store

        return S3Store(
            self.address.bucket,
            client_options={
                "allow_http": self._settings.get("endpoint", "").startswith("http://"),
                "connect_timeout": timedelta(seconds=TIMEOUT_SECONDS),
                "read_timeout": timedelta(seconds=silence),
                "timeout": timedelta(days=1),
            },
            retry_config={"max_retries": 0},
            **self._settings,
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise Conflict from None
        except (exceptions.BaseError, FileNotFoundError) as error:
            text = str(error)
            if isinstance(error, FileNotFoundError) and "<Code>NoSuchBucket<" not in text:
                raise Conflict from None
            kind, fault, remedy = self._diagnose(text)
            cause = OSError(errno.EIO, f"{self.address}: {fault}")
            raise kind(f"{cause.strerror}. {remedy}.") from cause

    def _diagnose(self, text: str) -> tuple[type[StorageError], str, str]:
        """The client has one type for most failures, so only its text tells them apart."""
        server = self._settings.get("endpoint", "AWS")
        status = _first(_STATUS, text)
        code = _first(_CODE, text) or f"HTTP {status}"
        if "/latest/api/token" in text or "/latest/meta-data" in text:
            remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            return StorageError, "no credentials are set, and this machine has given none", remedy
        if "without LOCATION" in text or code in ("AuthorizationHeaderMalformed", "PermanentRedirect"):
            return Refusal, "the bucket is in another region", "Set AWS_REGION to the bucket's"
        if code == "NoSuchBucket":
            return Refusal, f"{server} has no bucket {self.address.bucket}", "Check its name, or create it"
        if status in ("401", "403") or "Token" in code:
            remedy = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the profile, and their rights to the bucket"
            return Refusal, f"{server} refuses the credentials ({code})", remedy
        if status in ("400", "404", "405", "501") and code != "RequestTimeout":
            return Unsupported, f"{server} refuses the request ({code})", "Check AWS_ENDPOINT_URL and the bucket's name"
        if status:
            return StorageError, f"{server} has failed ({code})", "Check the server"
        reason = _first(_NETWORK, text) or "the connection failed"
        fault = f"{server} does not answer ({_PLAIN_WORDS.get(reason, reason.lower())})"
        return StorageError, fault, "Check AWS_ENDPOINT_URL, the network and the server"


def _first(pattern: re.Pattern[str], text: str) -> str:
    return next(iter(pattern.findall(text)), "")


def _entry(meta: Any) -> Entry:
    return Entry(meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())
