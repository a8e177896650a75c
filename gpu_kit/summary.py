"""Turns a run's results into a few short tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from gpu_kit.results import Result

BANDWIDTH_TARGET = 0.8
FEW_ROWS, FEW_ROWS_TARGET, MANY_ROWS_TARGET = 64, 0.9, 0.6
MOST_FAILURES = 8

Row = Sequence[object]


def summary(results: list[Result]) -> str:
    of: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        of[result["kind"]].append(result)
    facts = [f"{name} {value}" for each in of["kit"] + of["machine"] for name, value in _own_fields(each)]
    copying = next((each["copy_gb_per_s"] for each in of["machine"] if "copy_gb_per_s" in each), None)
    parts = [
        ", ".join(facts),
        _stages(results),
        "\n".join(f"FAILED {e['stage']}, {e['name']}: {e['error'][:200]}" for e in of["failure"][:MOST_FAILURES]),
        _workloads(of["workload"], copying),
        _matmul(of["matmul"], of["cublas"]),
        _attention(of["attention"], of["sdpa"]),
        "\n".join(f"wgmma beside mma.sync in {each['type']}: {each['verdict']}" for each in of["wgmma"]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def has_failed(results: list[Result]) -> bool:
    return any(each["kind"] == "failure" or each.get("outcome", "ended") != "ended" for each in results)


def _own_fields(result: Result) -> list[tuple[str, object]]:
    return [(name, value) for name, value in result.items() if name not in ("stage", "kind")]


def _stages(results: list[Result]) -> str:
    rows = []
    for stage in (each for each in results if each["kind"] == "stage"):
        own = [each for each in results if each["stage"] == stage["stage"]]
        failures = sum(each["kind"] == "failure" for each in own)
        notes = [f"skipped: {each['reason']}" for each in own if each["kind"] == "skipped"]
        notes += [f"{failures} FAILED"] if failures else []
        notes += [stage["outcome"].upper()] if stage["outcome"] != "ended" else []
        notes += re.findall(r"\w+ SUMMARY: .*", stage["output"])[:1]  # compute-sanitizer's, which counts warnings too
        rows.append((stage["stage"], stage["seconds"], "; ".join(notes) or "ok"))
    return _table("Stages", ("", "seconds", ""), rows)


def _workloads(workloads: list[Result], copying: float | None) -> str:
    rows = []
    for each in workloads:
        reading = each["decode_gb_per_s"]
        share = f"{reading / copying:.2f}" if reading and copying else None
        times = each["tokens_per_s"], each["first_token_ms"], each["decode_step_ms"]
        rows.append((each["format"], each["name"], *times, share))
    title = f"Workloads. The target for one stream is {BANDWIDTH_TARGET} of a copy's bandwidth."
    return _table(title, ("", "", "tokens/s", "first token ms", "step ms", "bandwidth"), rows)


def _matmul(ours: list[Result], cublas: list[Result]) -> str:
    theirs = {(each["matrix"], each["rows"]): each["microseconds"] for each in cublas}
    points: dict[tuple[str, str], dict[int, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for each in ours:
        points[each["format"], each["matrix"]][each["rows"]].append(each)
    counts = sorted({each["rows"] for each in ours})

    def cell(matrix: str, count: int, tiles: list[Result]) -> str | None:
        if (picked := next((each["microseconds"] for each in tiles if each["is_picked"]), None)) is None:
            return None
        if (baseline := theirs.get((matrix, count))) is None:
            return f"{picked:.0f}us"
        return f"{baseline / picked:.2f}/{baseline / min(each['microseconds'] for each in tiles):.2f}"

    rows: list[Row] = [(*key, *(cell(key[1], n, tiles[n]) for n in counts)) for key, tiles in points.items()]
    if rows:
        rows.append(("target", "", *(FEW_ROWS_TARGET if n <= FEW_ROWS else MANY_ROWS_TARGET for n in counts)))
    title = "Matmul's speed over that of cuBLAS in bfloat16, by rows: with the engine's tile / with the fastest"
    return "\n\n".join(filter(None, [_table(title, ("", "", *counts), rows), _fastest_tiles(ours)]))


def _fastest_tiles(ours: list[Result]) -> str:
    """For each row count, the tile that is fastest over all the matrices."""
    times: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in ours:
        times[each["format"], each["rows"]][each["tile"]].append(each["microseconds"])

    def fastest(tiles: dict[str, list[float]]) -> str | None:
        complete = [name for name in tiles if len(tiles[name]) == max(map(len, tiles.values()))]
        return min(complete, key=lambda name: geometric_mean(tiles[name]), default=None)

    formats, counts = list(dict.fromkeys(name for name, _ in times)), sorted({count for _, count in times})
    rows = [(count, *(fastest(times[name, count]) for name in formats)) for count in counts]
    return _table("The fastest tile over all matrices", ("rows", *formats), rows)


def _attention(ours: list[Result], sdpa: list[Result]) -> str:
    theirs = {each["case"]: each["microseconds"] for each in sdpa}
    rows = []
    for each in ours:
        baseline = theirs.get(each["case"])
        speed = baseline and f"{baseline / each['microseconds']:.2f}"
        rows.append((each["case"], each["microseconds"], baseline, speed))
    return _table("Attention, for one layer", ("", "ours us", "PyTorch us", "speed over PyTorch's"), rows)


def _table(title: str, heading: Row, rows: Iterable[Row]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines]) if len(cells) > 1 else ""
