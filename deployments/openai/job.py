"""A reply that has been accepted, and the outputs that wait to be read into it."""

import asyncio
from dataclasses import dataclass, field

from deployments.monitoring.ledger import Entry
from deployments.openai.answer import Answer
from deployments.openai.replies import Reply
from engine_worker.data import RequestStreamOutput

MAX_UNREAD_STEPS = 512


@dataclass(eq=False)
class Job:
    reply: Reply
    context: int  # that its prompts were checked against
    entry: Entry | None = None  # a Python caller's requests are not logged or counted
    inbox: asyncio.Queue[tuple[Answer, RequestStreamOutput] | Exception | None] = field(default_factory=asyncio.Queue)

    @property
    def choices(self) -> int:
        return sum(answer.request.generation_config.n for answer in self.reply.answers)

    @property
    def is_reader_behind(self) -> bool:
        return self.inbox.qsize() >= MAX_UNREAD_STEPS * len(self.reply.answers)

    def note_replica(self, replica: str | None) -> None:
        if self.entry:
            self.entry.replica = replica

    def note_loss(self) -> None:
        """An engine has died under one of its prompts."""
        if self.entry:
            self.entry.resumes += 1

    def abort(self) -> None:
        """Ends each choice with the finish reason `abort`."""
        self.inbox.put_nowait(None)

    def fail(self, error: Exception) -> None:
        self.inbox.put_nowait(error)
