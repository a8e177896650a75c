"""`shardserve trace`: downloads a server's trace, and formats the explanation of a request."""

from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

TIMEOUT_S = 120
BAR_WIDTH = 30


class TraceError(RuntimeError):
    pass


async def fetch(url: str, route: str, api_key: str | None, **parameters: str | float | None) -> bytes:
    base = url.rstrip("/").removesuffix("/v1")
    address = f"{base if '://' in base else 'http://' + base}/debug/{route}"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    given = {name: value for name, value in parameters.items() if value is not None}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session,
            session.get(address, params=given, headers=headers) as response,
        ):
            content = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TraceError(f"no answer from {address}: {str(error) or 'it took too long'}") from None
    if response.status == 401:
        raise TraceError("the server wants its API key; give it with --api-key or SHARDSERVE_API_KEY")
    if not response.ok or response.content_type != "application/json":
        cause = f"{address} gave status {response.status} and no trace; is this a shardserve server?"
        with suppress(msgspec.DecodeError, KeyError, TypeError):
            cause = msgspec.json.decode(content)["error"]["message"]
        raise TraceError(cause)
    return content


def omissions(trace: bytes) -> list[str]:
    """Returns a sentence for each thing that a downloaded trace lacks."""
    about = msgspec.json.decode(msgspec.json.decode(trace, type=dict[str, msgspec.Raw])["otherData"])
    cut = ["The oldest steps were left out, to keep the file small enough to open."] if about["cut_short"] else []
    return _no_answer_lines(about["did_not_answer"]) + cut


def format_explanation(explanation: dict[str, Any]) -> str:
    total = explanation["duration_ms"]
    took = "took" if explanation["is_finished"] else "is still running after"
    lines = [f"{explanation['id']} {took} {total:,.1f} ms.", ""]
    width = max((len(part["name"]) for part in explanation["parts"]), default=0)
    for part in explanation["parts"]:
        share = part["ms"] / total
        bar = "#" * round(share * BAR_WIDTH)
        lines.append(f"  {part['name']:{width}} {part['ms']:>10,.1f} ms {share:>4.0%}  {bar}")
    if shards := explanation["shards"]:
        width = max(len(shard["name"]) for shard in shards)
        lines += ["", f"  {'shard':{width}}  steps  working ms  waiting ms"]
        row = "  {name:{0}} {steps:>6} {working_ms:>11,.1f} {waiting_ms:>11,.1f}"
        lines += [row.format(width, **shard) for shard in shards]
    lines.append("")
    if name := explanation["waited_for"]:
        held_up = next(shard["held_up_ms"] for shard in shards if shard["name"] == name)
        lines.append(f"The others waited for {name}, which took {held_up:,.1f} ms longer than they did.")
    elif len(shards) > 1:
        lines.append("No shard was much slower than the others.")
    lines += filter(None, [explanation.get("early_end")])  # an older server sends none
    lines += explanation["notes"] + _no_answer_lines(explanation["missing"])
    return "\n".join(line.rstrip() for line in lines).rstrip()


def _no_answer_lines(names: list[str]) -> list[str]:
    return [f"No answer came from {name}." for name in names]
