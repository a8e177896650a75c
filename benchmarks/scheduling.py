"""Microseconds for each sequence to schedule a decoding step and lay out its tables, as the batch grows.

python benchmarks/scheduling.py
"""

import statistics
import time

from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.devices.cpu import CpuDevice
from engine_worker.executor.step_tables import StepTables
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import pages_for

SHARED, OWN, STEPS = 256, 256, 128


def microseconds(sequences: int) -> float:
    context = SHARED + OWN + 2 * STEPS
    scheduler = Scheduler(sequences * pages_for(context), sequences, MAX_STEP_TOKENS, MAX_STEP_TOKENS, True, stages=1)
    tables, times = StepTables(CpuDevice(threads=2), context), []
    for number in range(sequences):
        scheduler.add(Sequence(str(number), 0, [0] * SHARED + [number] * OWN, SHARED + OWN))
    while len(times) < STEPS:
        began = time.perf_counter()
        batch = scheduler.schedule()
        tables.upload(batch.step)
        for _, sequence, _ in batch.awaited_rows():
            sequence.tokens.append(0)
        if all(chunk.is_decode for chunk in batch.step.chunks):
            times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times) / sequences


if __name__ == "__main__":
    results = {sequences: microseconds(sequences) for sequences in (16, 32, 64, 128, 256)}
    for sequences, each in results.items():
        print(f"{sequences} sequences: {each:.1f} µs each, {each / results[16]:.2f} of that at 16")
