"""Sizes that the scheduler, the kernels and the settings agree on."""

PAGE = 16  # tokens in a page of the KV cache
BLOCK_PAGES = 8  # pages in a key block, the unit in which CPU attention reads the cache
RUN_FIELDS = 6  # integers that describe a run to a kernel. A run is consecutive rows of one sequence.
SCAN_FIELDS = 4  # the same for a scan, which takes a recurrent state through one sequence's rows
NO_STATE = -1  # in place of a recurrent state's slot: zeros if it is read, and nowhere if it is written

# Compiled libraries plan their buffers for steps up to this size.
MAX_STEP_TOKENS = 2048
MAX_STEP_SEQUENCES = 256

# In a step, token PENDING_TOKEN + n stands for the nth token of the sampling that the device has been given last.
PENDING_TOKEN = 2**30
# This is added to the tokens of a pair's second text, for an encoder that tells the two apart.
SECOND_SEGMENT = 2**24

# What a shard's kernels add up over a step's layers: the rows that its experts take, and the experts that take any.
LOAD_COUNTERS = ("expert_rows", "experts_read")

# Weights and activations are quantized in groups of this many adjacent values, so ranks split between groups.
GROUP = 32
TILE = GROUP  # outputs of a matrix that are stored side by side, and that a matmul computes together
STRIP = 16  # outputs that one tensor-core instruction computes

NO_ADAPTER = -1  # in place of an adapter's slot: the base model
RANK_BLOCK = 16  # an adapter's rank is padded to a multiple of this
ADAPTER_BAND = 8  # the most rows of one adapter that go through its weights together
BAND_FIELDS = 3  # integers in an entry of a table of bands, which `executor/adapter_tables.py` describes

# GPU ranks sum up to this many rows by gathering all of them. Past it, each rank sums a share of the rows.
GATHERED_ROWS = 64
# The global functions through which compiled code reaches NCCL.
EXCHANGE_PARTS = "shardserve.exchange_parts"
GATHER_SUMS = "shardserve.gather_sums"


def whole_groups(size: int) -> int:
    return size + -size % GROUP
