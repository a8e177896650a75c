"""Other versions of the tiny model's weights."""

import numpy as np

from tests.support import tiny

BODY = {"prompt": tiny.random_tokens(40), "max_tokens": 24, "temperature": 1, "seed": 3, "ignore_eos": True}
BODY |= {"logprobs": 0, "return_token_ids": True}


def trained(seed):
    """An `edit_weights` that changes every tensor."""

    def edit(weights):
        random = np.random.RandomState(seed)
        for values in weights.values():
            values *= random.uniform(0.5, 1.5, values.shape).astype(np.float32)

    return edit


def answer(*chunks):
    """The version that a reply or all a stream's chunks name, and each choice's tokens and logprobs."""
    (version,) = {chunk.get("weight_version") for chunk in chunks}
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        logprobs = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
        choices.setdefault(choice["index"], []).extend(zip(choice["token_ids"] or [], logprobs, strict=True))
    return version, choices
