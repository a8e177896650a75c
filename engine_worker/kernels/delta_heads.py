"""The shape of a Gated DeltaNet layer on one shard. It is plain data, so describing a model needs no compiler."""

from dataclasses import dataclass

from engine_worker.constants import whole_groups


@dataclass(frozen=True)
class DeltaHeads:
    """A projected row is [channels, output gates, rates, strengths]. The channels are queries, keys and values.

    A mixed row is [convolved channels, decays, strengths]. The last two parts of each are padded to whole groups.
    A state is a matrix for each value head, and then the channels of the last `taps - 1` tokens, oldest first.
    """

    key_size: int
    value_size: int
    values: int  # value heads
    group: int  # value heads that share a query and key head
    skipped: int  # value heads of its first key head that another rank has
    taps: int  # tokens that the convolution reads

    @property
    def keys(self) -> int:
        return -(-(self.skipped + self.values) // self.group)

    @property
    def keys_start(self) -> int:
        return self.keys * self.key_size

    @property
    def values_start(self) -> int:
        return 2 * self.keys_start

    @property
    def width(self) -> int:
        """Of the result."""
        return self.values * self.value_size

    @property
    def channels(self) -> int:
        return self.values_start + self.width

    @property
    def padded_values(self) -> int:
        return whole_groups(self.values)

    @property
    def mixed_width(self) -> int:
        return self.channels + 2 * self.padded_values

    @property
    def history_start(self) -> int:
        return self.width * self.key_size

    @property
    def state_size(self) -> int:
        return self.history_start + (self.taps - 1) * self.channels
