"""A run's own copy of its requests. It is on disk, so memory does not grow with the file, and edits do not reach it."""

import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Self

from deployments.batch.format import BatchRequest
from deployments.launch.reaper import if_killed

_SCHEMA = """
pragma journal_mode = off;
pragma synchronous = off;
create table if not exists requests (number integer primary key, custom_id text unique, url, body, fault);
create table if not exists answered (number integer primary key);
"""
_UNANSWERED = "from requests where not exists (select 1 from answered where answered.number = requests.number)"


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator[Self]:
        with tempfile.TemporaryDirectory(prefix="shardserve-batch") as folder, if_killed(["rm", "-r", folder]):
            try:
                with closing(cls(Path(folder, "requests.sqlite"))) as spool:
                    yield spool
            except sqlite3.OperationalError as error:
                raise OSError(f"cannot copy the requests to {folder}: {error}; set TMPDIR to another disk") from error

    def close(self) -> None:
        self._database.close()

    def add(self, requests: Iterable[BatchRequest]) -> None:
        with self._database:
            for request in requests:
                if request.custom_id and (first := self.named(request.custom_id)):
                    # Its result has no custom_id, so that a lookup by that finds the first line's.
                    fault = f"Its custom_id, {request.custom_id[:100]}, is also that of line {first.number}."
                    request = replace(request, custom_id=None, body=b"", fault=fault)
                self._database.execute("insert into requests values (?, ?, ?, ?, ?)", astuple(request))

    def named(self, custom_id: str) -> BatchRequest | None:
        return next(self._select("from requests where custom_id = ?", custom_id), None)

    def numbered(self, number: int) -> BatchRequest:
        return next(self._select("from requests where number = ?", number))

    def mark_answered(self, number: int) -> bool:
        """Returns whether that is news. Other processes see it after `commit`."""
        return self._database.execute("insert or ignore into answered values (?)", [number]).rowcount == 1

    def commit(self) -> None:
        self._database.commit()

    def unanswered(self, lines: range = range(2**62)) -> Iterator[BatchRequest]:
        """The requests that are still to run."""
        return self._select(f"{_UNANSWERED} and fault is null and number >= ? and number < ?", lines.start, lines.stop)

    def faulty(self) -> Iterator[BatchRequest]:
        return self._select("from requests where fault is not null")

    def __len__(self) -> int:
        return self._database.execute("select count(*) from requests").fetchone()[0]

    @property
    def last_number(self) -> int:
        return self._database.execute("select max(number) from requests").fetchone()[0]

    @property
    def mean_body_bytes(self) -> int:
        return int(self._database.execute("select avg(length(body)) from requests").fetchone()[0])

    def _select(self, source: str, *values: object) -> Iterator[BatchRequest]:
        return (BatchRequest(*row) for row in self._database.execute(f"select * {source} order by number", values))
