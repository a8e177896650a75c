"""Runs pooling models without a server."""

from itertools import count

import numpy as np

from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.pooling.prompt import Pairs, Texts
from deployments.frontend.request import GenerationRequest
from deployments.frontend.truncation import Truncation
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.data import Request
from engine_worker.data.request import PoolingInput
from engine_worker.scheduling.owner import Owner

_numbers = count()


def request(inputs, **owner):
    return Request(f"p{next(_numbers)}", [PoolingInput(tokens) for tokens in inputs], owner=Owner(**owner))


def run(engine, *requests):
    """Each request's output, in the order in which they end."""
    outputs = []
    engine.on_outputs = outputs.extend
    for each in requests:
        engine.add_request(each)
    while not engine.empty():
        engine.step()
    return {output.request_id: output for output in outputs}


def rows(engine, *requests):
    """Runs the requests together, and gives each one's rows."""
    outputs = run(engine, *requests)
    return [np.frombuffer(outputs[each.id].vectors, np.float32).reshape(len(each.inputs), -1) for each in requests]


def answers(engine, inputs):
    """The vectors of texts or the scores of pairs, cut to the model's length as sentence-transformers cuts them."""
    prompt = (Texts if isinstance(inputs[0], str) else Pairs)(param="input", inputs=inputs)
    asked = GenerationRequest(prompt, truncation=Truncation(None, "right"))
    context = engine.config.max_single_sequence_length
    (part,) = InputProcessor(find_checkpoint(engine.config)).prepare("all", asked, context)
    (delta,) = part.process(run(engine, part.request)["all"])
    return np.array(delta.vectors) if isinstance(prompt, Texts) else np.array(delta.vectors)[:, 0]


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
