"""The file of results, which is also a batch's only record of its progress."""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from deployments.batch.format import RESULT_START, BatchResult, parse_result
from deployments.batch.lines import Line, read_lines

SYNC_S = 5  # a loss of power takes the results of this long, which the next run makes again


class Output:
    """It is locked while it is open. Nothing in it changes before `keep_only_answers`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"{path} is not a plain file; the output has to be one, so that a batch can be resumed")
        self.name, self._path = path, path.resolve()
        self._file = self._locked(self._path)
        self._is_tidy = True
        self._synced = time.monotonic()

    def close(self) -> None:
        with self._writing(), self._file:
            os.fsync(self._file.fileno())

    def answers(self) -> Iterator[tuple[Line, BatchResult]]:
        """The earlier results that have not failed."""
        for line in read_lines(self._path):
            result = parse_result(line.content)
            if result is None and not _is_torn(line):
                remedy = "name another output file, or remove that line"
                raise ValueError(f"line {line.number} of {self.name} is not a result of shardserve batch; {remedy}")
            if result is None or result.has_failed or not line.is_ended:
                self._is_tidy = False
            if result and not result.has_failed:
                yield line, result

    def keep_only_answers(self) -> None:
        """Drops the failures and any unfinished line that `answers` has found. The file is replaced in one step."""
        if self._is_tidy:
            return
        draft = self._path.with_name(f".{self._path.name}.rewriting")
        try:
            with self._writing():
                with draft.open("wb") as file:
                    shutil.copymode(self._path, draft)
                    file.writelines(line.content + b"\n" for line, _ in self.answers())
                    file.flush()
                    os.fsync(file.fileno())
                with self._file:
                    self._file = self._locked(draft)
                    draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def append(self, line: bytes) -> None:
        """Leaves a whole line or none, unless the process is killed."""
        with self._writing():
            if not self._is_at(self._file, self._path):
                raise ValueError(f"{self.name} was removed or replaced while the batch ran")
            size = self._file.seek(0, os.SEEK_END)
            try:
                while line:
                    line = line[self._file.write(line) :]
            except BaseException:
                self._file.truncate(size)
                raise
            if time.monotonic() - self._synced > SYNC_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _locked(self, path: Path) -> FileIO:
        while True:
            file = path.open("ab", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise ValueError(f"another batch is writing to {self.name}") from None
            if self._is_at(file, path):  # or the lock's last holder has just replaced it
                return file
            file.close()

    @staticmethod
    def _is_at(file: FileIO, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot write {self.name}: {error.strerror}; the results so far are kept") from error


def _is_torn(line: Line) -> bool:
    """Whether a kill has cut it short. A loss of power may also leave zeros."""
    return not line.is_ended and RESULT_START.startswith(line.content.rstrip(b"\0")[: len(RESULT_START)])
