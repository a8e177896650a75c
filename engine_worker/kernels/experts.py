"""The operations of a mixture of experts."""


class ExpertOps:
    """Each kind of device has a subclass."""
