"""`shardserve validate`: loads a model as a server would, but without Ray, and runs one prompt."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from deployments.frontend.input_processor import InputProcessor
from deployments.settings.serve import ServeSettings
from engine_worker.data import Data, ImageData, Request, TextData
from engine_worker.data.output import RequestOutput
from engine_worker.data.request import PoolingInput
from engine_worker.engine.selection import start_engine
from engine_worker.errors import REMEDIES, LoadError, LoadStage, loading, stage_seconds
from engine_worker.executor.executor import Executor
from engine_worker.executor.local_group import open_runners, run_local_group
from engine_worker.generation_config import GenerationConfig

PROMPT = "Hi"
OUTPUT_TOKENS = 4


@dataclass(frozen=True)
class Report:
    seconds: dict[LoadStage, float]  # has no entry for a stage that was not run
    failure: LoadError | None

    def __str__(self) -> str:
        lines = []
        for stage in REMEDIES:
            outcome = "FAILED" if self.failure and self.failure.stage == stage else "ok"
            result = f"{outcome:8}{self.seconds[stage]:7.2f} s" if stage in self.seconds else "not run"
            lines.append(f"{stage:17}{result}")
        if failure := self.failure:
            lines += ["", f"Stage:  {failure.stage}", f"Cause:  {failure.cause}", f"Remedy: {failure.remedy}"]
        return "\n".join(lines)


def validate(settings: ServeSettings) -> Report:
    seconds: dict[LoadStage, float] = {}
    reset_token = stage_seconds.set(seconds)
    try:
        try:
            settings = settings.pinned()
            runners = open_runners(settings.engine_config(), settings.device)
        finally:
            seconds.pop("library", None)  # opening a device or a model_lib counts as this stage but does not finish it
        run_local_group(runners, partial(_run_prompt, settings))
    except LoadError as error:
        # Only earlier stages have passed. A later one may have a time too: the weights' size is checked early.
        reached = list(REMEDIES)[: list(REMEDIES).index(error.stage)]
        passed = {stage: seconds[stage] for stage in reached if stage in seconds}
        return Report(passed | {error.stage: seconds.get(error.stage, 0)}, error)
    finally:
        stage_seconds.reset(reset_token)
    return Report(seconds, None)


def _run_prompt(settings: ServeSettings, executor: Executor) -> None:
    with loading("tokenizer"):
        tokenizer = InputProcessor(executor.runner.checkpoint, settings.chat_template).tokenizer
    outputs: list[RequestOutput] = []
    engine = start_engine(settings.engine_config(), executor)
    engine.on_outputs = outputs.extend
    inputs: list[Data] = [TextData(PROMPT)]
    if executor.runner.checkpoint.model.pooling:
        inputs = [PoolingInput(tokenizer.encode(PROMPT, add_special_tokens=True))]
    if vision := executor.runner.checkpoint.model.vision:
        inputs.append(ImageData(np.zeros((1, vision.input_size, vision.input_size, 3), np.uint8), vision.embed_size))
    with loading("inference"):
        engine.add_request(Request("validate", inputs, GenerationConfig(max_tokens=OUTPUT_TOKENS)))
        while not engine.empty():
            engine.step()
        if errors := [choice.error for each in outputs for choice in each.choices if choice.error]:
            raise RuntimeError(errors[0])
