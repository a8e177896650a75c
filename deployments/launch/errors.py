"""Why `shardserve serve` has to exit, in one line."""

import re


class StartupError(RuntimeError):
    pass


def root_cause(*reports: str | Exception) -> str:
    """Serve reports a failed replica as nested tracebacks, which end with the exception that we raised."""
    text = "\n".join(map(str, reports))
    causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)$", text, re.MULTILINE)
    return causes[-1] if causes else " ".join(text.split()) or repr(reports[0])
