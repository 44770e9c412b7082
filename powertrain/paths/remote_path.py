"""A path in object storage, through fsspec.

fsspec's own ``exists`` and ``isfile`` answer False after any error, so an outage would look like a lost checkpoint.
Here an object is missing only if the store says so. Any other failure is retried, and then is a ``StorageError``.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import errno
import fnmatch
import functools
import io
import logging
import os
import posixpath
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypeVar

from powertrain import heartbeat
from powertrain.errors import PowertrainError, StorageError

T = TypeVar("T")
U = TypeVar("U")

log = logging.getLogger("powertrain")
RETRY_SECONDS = 300.0
_WRITE_BYTES = 8 * 2**20
_LASTING_ERRNOS = (errno.EINVAL, errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENAMETOOLONG)
_is_up: dict[str, bool] = {}  # by store: it has answered, or has been given up on
_is_progress = contextvars.ContextVar("is_progress", default=True)  # of a thread's requests, for the watchdog
# Each is called before an attempt to change anything under its folder, and raises to forbid it.
write_guards: dict[RemotePath, Callable[[RemotePath], None]] = {}


@functools.cache
def _file_system(store: str, pid: int) -> Any:
    """A client does not survive a fork. The parent's stays cached, since closing it in a child would block."""
    from fsspec.core import url_to_fs

    return url_to_fs(store, use_listings_cache=False, skip_instance_cache=True)[0]


def forget_clients() -> None:
    """Have the next request read the endpoint and the credentials again."""
    _file_system.cache_clear()
    _is_up.clear()


def in_threads(function: Callable[[T], U], items: Iterable[T], threads: int = 8) -> list[U]:
    """``map``, for calls that spend their time waiting for a store."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, initializer=_is_progress.set, initargs=(_is_progress.get(),)) as pool:
        return list(pool.map(function, items))


def start_periodic(loop: Callable[[threading.Event], None], name: str) -> threading.Event:
    """Run ``loop`` in a thread until the result is set. Its requests go on in a run that hangs, so are no progress."""
    stop = threading.Event()

    def run() -> None:
        _is_progress.set(False)
        loop(stop)

    threading.Thread(target=run, name=name, daemon=True).start()
    return stop


def _beat() -> None:
    if _is_progress.get():
        heartbeat.beat()


def _is_transient(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, PermissionError) and error.errno not in _LASTING_ERRNOS
    # Each client library has exceptions of its own for a broken connection.
    return not isinstance(error, (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ImportError))


class Stat(NamedTuple):
    st_size: int


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    """Has the methods of ``pathlib.Path`` that reading a run's folder takes. A folder exists while it has objects."""

    store: str  # such as "s3://bucket"
    key: str = ""

    @classmethod
    def of(cls, url: str) -> RemotePath:
        protocol, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        return cls(f"{protocol}://{bucket}") / key

    def __str__(self) -> str:
        return f"{self.store}/{self.key}" if self.key else self.store

    def __truediv__(self, name: str | os.PathLike[str]) -> RemotePath:
        return RemotePath(self.store, posixpath.normpath(f"/{self.key}/{os.fspath(name)}").lstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> RemotePath:
        return self / ".."

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def is_relative_to(self, folder: object) -> bool:
        return isinstance(folder, RemotePath) and f"{self}/".startswith(f"{folder}/")

    def relative_to(self, folder: RemotePath) -> str:
        return self.key.removeprefix(folder.key).lstrip("/")

    def resolve(self) -> RemotePath:
        return self

    def absolute(self) -> RemotePath:
        return self

    def is_symlink(self) -> bool:
        return False

    # Requests

    @property
    def fs(self) -> Any:
        return _file_system(self.store, os.getpid())

    def request(self, verb: str, call: Callable[[Any, str], T], is_write: bool = False) -> T:
        """``call(fs, url)``, tried again while its failure may pass. ``verb`` completes "Cannot ..."."""
        deadline, pause = time.monotonic() + RETRY_SECONDS, 0.25
        while True:
            try:
                result = call(self.fs, str(self))
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
                _is_up[self.store] = True
                raise FileNotFoundError(errno.ENOENT, str(error), str(self)) from None
            except PowertrainError:
                raise
            except Exception as error:
                cause = str(error).rstrip(".") or type(error).__name__
                if time.monotonic() > deadline:  # the clean-up that follows should not wait as long again
                    _is_up[self.store] = False
                # A job begins by reading, and a store that fails then is more likely misconfigured than down.
                if not (_is_transient(error) and _is_up.get(self.store, is_write)):
                    advice = "Check the store's address, the credentials and what they permit."
                    raise StorageError(f"Cannot {verb} {self}: {cause}. {advice}") from error
                if pause == 4:
                    log.warning("Cannot %s %s: %s. Trying again for up to %d s.", verb, self, cause, RETRY_SECONDS)
                time.sleep(min(pause, 15) * random.SystemRandom().uniform(0.5, 1))  # the run's generator stays as it is
                pause *= 2
            else:
                _is_up[self.store] = True
                return result
            finally:
                _beat()

    def _change(self, verb: str, call: Callable[[Any, str], T]) -> T:
        def guarded(fs: Any, url: str) -> T:
            self._check_guards()
            return call(fs, url)

        return self.request(verb, guarded, is_write=True)

    def _check_guards(self) -> None:
        for folder, guard in list(write_guards.items()):
            if self.is_relative_to(folder):
                guard(self)

    # Reading

    def _info(self) -> dict[str, Any]:
        try:
            return self.request("read", lambda fs, url: fs.info(url))
        except FileNotFoundError:
            return {"type": None}

    def exists(self) -> bool:
        return self._info()["type"] is not None

    def is_file(self) -> bool:
        return self._info()["type"] == "file"

    def is_dir(self) -> bool:
        return self._info()["type"] == "directory"

    def stat(self) -> Stat:
        return Stat(self.request("read", lambda fs, url: fs.info(url))["size"])

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        if stop is not None and stop <= (start or 0):  # a server ignores an empty range, and sends all
            return b""
        return self.request("read", lambda fs, url: fs.cat_file(url, start=start, end=stop))

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb", "An object is written whole, by write_bytes or write_from."
        return io.BufferedReader(_Ranges(self, self.stat().st_size))

    def _listing(self, call: Callable[[Any, str], Iterable[dict[str, Any]]]) -> dict[RemotePath, dict[str, Any]]:
        try:
            entries = self.request("list", lambda fs, url: list(call(fs, url)))
        except FileNotFoundError:
            return {}
        from fsspec.core import strip_protocol

        start = strip_protocol(str(self)).rstrip("/") + "/"
        names = ((entry["name"].removeprefix(start), entry) for entry in entries if entry["name"].startswith(start))
        return {self / name: entry for name, entry in names if name}

    def iterdir(self) -> Iterator[RemotePath]:
        return iter(self._listing(lambda fs, url: fs.ls(url, detail=True)))

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def sizes(self) -> dict[RemotePath, int]:
        """Of all objects under this folder, at any depth."""
        found = self._listing(lambda fs, url: fs.find(url, detail=True).values())
        return {path: entry["size"] for path, entry in found.items() if not entry["name"].endswith("/")}

    # Writing. An object appears whole, or not at all.

    def write_bytes(self, data: bytes) -> None:
        with self._needing_bucket():
            self._change("write", lambda fs, url: fs.pipe_file(url, data))

    def write_from(self, write: Callable[[BinaryIO], object]) -> None:
        """Upload what ``write`` puts into its stream, a part at a time. After a failure it is called anew."""

        def upload(fs: Any, url: str) -> Exception | None:
            """Returns an error that is ``write``'s own, and so is not the store's to explain."""
            with contextlib.closing(_Upload(fs, url)) as stream:
                try:
                    write(stream)  # type: ignore[arg-type]
                except Exception as error:
                    if stream.error is None:
                        return error
                    raise stream.error from None  # which torch.save hides behind one of its own
                if stream.file is not None:  # it has taken a while
                    self._check_guards()
                stream.commit()
            return None

        with self._needing_bucket():
            error = self._change("write", upload)
        if error is not None:
            raise error

    def copy_from(self, source: RemotePath) -> None:
        """Within one store, which copies the bytes itself."""
        self._change("write", lambda fs, url: fs.cp_file(str(source), url))

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._change("delete", lambda fs, url: fs.rm_file(url))

    def abort_uploads(self) -> None:
        """S3 keeps the parts of a killed upload, unlisted and at a price, until it is aborted."""

        def abort(fs: Any, url: str) -> None:
            bucket = fs.split_path(url)[0]
            for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{self.key}/").get("Uploads", ()):
                fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])

        if hasattr(self.fs, "abort_mpu"):
            with contextlib.suppress(StorageError, FileNotFoundError):  # it takes permissions that nothing else needs
                self._change("clean", abort)

    def check_bucket(self) -> None:
        """Some stores would create a misspelt bucket at the first write."""

        def look(fs: Any, url: str) -> None:
            with contextlib.suppress(PermissionError):  # the credentials may be for one prefix only
                fs.info(url)

        if self.fs.async_impl:  # the cloud stores are; `memory` and `sftp`, which have no buckets, are not
            with self._needing_bucket():
                RemotePath(self.store).request("reach", look)

    @contextlib.contextmanager
    def _needing_bucket(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise StorageError(f"Cannot use {self}: the bucket {self.store} does not exist. Create it.") from None


class _Ranges(io.RawIOBase):
    """Reads an object with a request for each call."""

    def __init__(self, path: RemotePath, size: int) -> None:
        self.path, self.size, self.position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.path.read_bytes(self.position, min(self.position + len(buffer), self.size))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self.path.read_bytes(self.position, self.size)
        self.position += len(data)
        return data


class _Upload:
    """A small object takes one request. A larger one goes in parts, so that it is never copied whole."""

    def __init__(self, fs: Any, url: str) -> None:
        self.fs, self.url = fs, url
        self.start = bytearray()
        self.file: Any = None
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        if self.file is None and len(self.start) + len(view) <= _WRITE_BYTES:
            self.start += view
            return len(view)
        try:
            if self.file is None:
                self.file = self.fs.open(self.url, "wb", autocommit=False)
                self.file.write(self.start)
            for offset in range(0, len(view), _WRITE_BYTES):
                self.file.write(view[offset : offset + _WRITE_BYTES])
                _beat()
        except Exception as error:
            self.error = self.error or error
            raise
        return len(view)

    def flush(self) -> None: ...

    def commit(self) -> None:
        if self.file is None:
            self.fs.pipe_file(self.url, bytes(self.start))
        else:
            self.file.close()
            self.file.commit()
            self.file = None

    def close(self) -> None:
        """Abandon what has not been committed."""
        if self.file is not None:
            with contextlib.suppress(Exception):
                self.file.closed = True  # or it would upload the rest when it is collected
            with contextlib.suppress(Exception):
                self.file.discard()
