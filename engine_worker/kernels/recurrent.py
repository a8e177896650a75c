"""The operations of recurrent layers."""


class RecurrentOps:
    """Each kind of device has a subclass."""
