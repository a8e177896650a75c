"""One run of a batch file: finds which lines are still to be answered, and writes their results."""

import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from deployments.batch.format import Answer, BatchRequest, failure_of, parse_request, result_line
from deployments.batch.identity import model_digest
from deployments.batch.lines import read_lines
from deployments.batch.output import Output
from deployments.batch.spool import Spool
from deployments.embedded.ray_driver import any_cluster
from deployments.ingress.bodies import MAX_BODY_BYTES
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint

SHOWN_FAILURES = 5


@dataclass
class Tally:
    lines: int
    earlier: int = 0  # answered by earlier runs
    answered: int = 0
    failed: int = 0
    first_failures: list[tuple[int, str]] = field(default_factory=list)

    @property
    def left(self) -> int:
        return self.lines - self.earlier - self.answered - self.failed


class Job:
    def __init__(self, settings: ServeSettings, spool: Spool, output: Output) -> None:
        self._settings, self._spool, self._output = settings, spool, output
        self._model = model_digest(settings)
        self.tally = Tally(len(spool))

    @classmethod
    @contextmanager
    def open(cls, settings: ServeSettings, source: Path, target: Path) -> Iterator[Self]:
        """Raises `ValueError`, and changes nothing, unless `target` is new or holds results of these requests."""
        if target.exists() and source.samefile(target):
            raise ValueError(f"{target} is the input; name another output file")
        limit = MAX_BODY_BYTES + (settings.max_image_bytes * 4 // 3 if find_checkpoint(settings).model.vision else 0)
        with Spool.temporary() as spool:
            spool.add(parse_request(line, limit) for line in read_lines(source, limit))
            if not any(spool.unanswered()) and (first := next(spool.faulty(), None)):
                form = "it must be UTF-8, with one JSON request on each line"
                raise ValueError(f"{source} has no batch request; {form}. Line {first.number}: {first.fault}")
            with closing(Output(target)) as output:
                job = cls(settings, spool, output)
                job._resume(source)
                yield job

    def run(self) -> Generator[None]:
        """Yields after each result."""
        for request in self._spool.faulty():
            self._write(request, None)
            yield
        if self.tally.left:
            with closing(self._answers()) as answers:
                for number, answer in answers:
                    self._write(self._spool.numbered(number), answer)
                    yield

    def _resume(self, source: Path) -> None:
        for line, result in self._output.answers():
            where, name = f"line {line.number} of {self._output.name}", result.custom_id[:100]
            remedy = "name another output file, or remove that line"
            if result.model_digest != self._model:
                cause = "another model, quantization, chat template, pooling or set of adapters"
                raise ValueError(f"{where} was answered with {cause}; use the same, or name another output file")
            if (request := self._spool.named(result.custom_id)) is None:
                raise ValueError(f"{where} answers the custom_id {name}, which {source} does not have; {remedy}")
            if request.digest != result.request_digest:
                raise ValueError(f"line {request.number} of {source} has changed since {where} answered it; {remedy}")
            if not self._spool.mark_answered(request.number):
                raise ValueError(f"{where} answers the custom_id {name} a second time; {remedy}")
            self.tally.earlier += 1
        self._spool.commit()
        self._output.keep_only_answers()

    def _answers(self) -> Generator[tuple[int, Answer]]:
        if self._settings.replica_range[1] == 1:
            from deployments.batch.replica import answer_here

            yield from answer_here(self._settings, self._spool.unanswered())
            return
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with any_cluster():
            signal.signal(signal.SIGTERM, on_sigterm)  # connecting to Ray has set a handler of its own
            from deployments.batch.on_ray import answer_on_ray

            yield from answer_on_ray(self._settings, self._spool)

    def _write(self, request: BatchRequest, answer: Answer | None) -> None:
        self._output.append(result_line(self._model, request, answer))
        tally = self.tally
        if failure := failure_of(request, answer):
            tally.failed += 1
            tally.first_failures = sorted([*tally.first_failures, (request.number, failure["message"])])
            del tally.first_failures[SHOWN_FAILURES:]
        else:
            tally.answered += 1
