"""Tries a request's grammar in a helper process, so that an engine is only sent those that it can compile in time."""

import hashlib
import re
from collections import OrderedDict
from dataclasses import dataclass

from deployments.frontend.helpers import HelperCrashError, HelperTimeoutError, Limits, in_helper
from deployments.frontend.workers import Lane, Load
from engine_worker.sampling.grammar import grammar_error_on_a_small_stack

QUICK, SLOW = Limits(0.1, 2**30), Limits(3, 2**30)
REMEMBERED = 1024


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    is_slow: bool = False


class GrammarChecker:
    """Every grammar gets a short try first, so a quick one never waits for a slow one. Use it from one event loop."""

    def __init__(self) -> None:
        self._quick, self._slow = Lane("schemas", 2), Lane("slow schemas", 1)
        self._verdicts: OrderedDict[tuple[str, bytes], Verdict] = OrderedDict()

    async def check(self, tenant: str, lark: str) -> Verdict:
        key, load = (tenant, hashlib.sha256(lark.encode()).digest()), Load(tenant, len(lark))

        def attempt(limits: Limits) -> Verdict | None:
            """A copy of this grammar may have been judged while this one waited."""
            return self._verdicts.get(key) or _verdict(lark, limits)

        verdict = self._verdicts.get(key) or await self._quick.run(load, attempt, QUICK)
        verdict = verdict or await self._slow.run(load, attempt, SLOW)
        self._verdicts[key] = verdict = verdict or Verdict(f"it takes more than {SLOW.cpu_s:g} s to compile")
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > REMEMBERED:
            self._verdicts.popitem(last=False)
        return verdict


def _verdict(lark: str, limits: Limits) -> Verdict | None:
    """None if the time ran out."""
    try:
        fault = in_helper(limits, grammar_error_on_a_small_stack, lark)
    except HelperTimeoutError:
        return None
    except HelperCrashError:
        return Verdict(f"it crashes the compiler, or needs more than {limits.memory // 2**20} MiB")
    # Without the lines of our own grammar.
    return Verdict(fault and re.sub(r"^at \d+\(\d+\): |\n +\d+ \| (?s:.*)", "", fault)[:500], limits is SLOW)
