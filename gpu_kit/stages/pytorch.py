"""Times the baselines: cuBLAS and scaled_dot_product_attention, through the machine's PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

from gpu_kit.contents import Contents
from gpu_kit.plan import AttentionCase, MatrixShape, Plan
from gpu_kit.results import Unavailable, attempt, record
from gpu_kit.timing import time_replays

try:
    import torch
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import linear, scaled_dot_product_attention
except ModuleNotFoundError as error:
    raise Unavailable("PyTorch is not installed") from error

DEVICE = "cuda"


def run(contents: Contents, which: str) -> None:
    if not torch.cuda.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} sees no GPU")
    plan = contents.plan
    if which == "matmul":
        record("machine", torch=str(torch.__version__))
        for matrix, shape in plan.matrices.items():
            with attempt(matrix):
                _matmul(plan, matrix, shape)
    else:
        for case in plan.attention_cases:
            with attempt(str(case)):
                _attention(plan, case)


def _matmul(plan: Plan, matrix: str, shape: MatrixShape) -> None:
    copies = plan.copies(2 * shape.outputs * shape.inputs)
    weights = [_random(torch.bfloat16, shape.outputs, shape.inputs) / shape.inputs**0.5 for _ in range(copies)]
    for rows in shape.row_counts:
        x = _random(torch.bfloat16, rows, shape.inputs)
        record("cublas", matrix=matrix, rows=rows, **_time(plan, [partial(linear, x, each) for each in weights]))


def _attention(plan: Plan, case: AttentionCase) -> None:
    """Its keys and values are contiguous, where ours are in pages."""
    query_heads, kv_heads, size = plan.heads
    queries = _random(torch.float16, case.streams, query_heads, case.rows, size)
    copies = plan.copies(2 * 2 * case.streams * kv_heads * case.keys * size)
    caches = [_random(torch.float16, 2, case.streams, kv_heads, case.keys, size) for _ in range(copies)]
    # `is_causal` would put the rows at the start of the keys.
    mask = causal_lower_right(case.rows, case.keys) if 1 < case.rows < case.keys else None
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=case.rows == case.keys, enable_gqa=True)
    record("sdpa", case=str(case), **_time(plan, [partial(attend, queries, *cache) for cache in caches]))


def _random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def _time(plan: Plan, turns: Sequence[Callable[[], object]]) -> dict:
    calls = plan.calls(len(turns))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a capture may not make handles or workspaces, which belong to a stream
        turns[0]()
    with torch.cuda.graph(graph, stream=stream):
        for turn in islice(cycle(turns), calls):
            turn()
    return time_replays(graph.replay, _event, calls, plan.repeats)


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
