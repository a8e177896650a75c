"""Updates a running model's weights, for HTTP and Python callers alike."""

import asyncio
import logging
import time
from dataclasses import replace

from deployments.frontend.frontend import Frontend
from engine_worker.checkpoints.weight_version import WeightVersion, find_weights, weights_digest
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError, RequestError, loading
from engine_worker.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


async def update_weights(frontend: Frontend, address: str, name: str | None, revision: str | None) -> str:
    """Returns the version's name. Until every engine has checked the new weights, nothing changes."""
    engine, versions = frontend.engine, frontend.dispatcher.versions
    try:
        version = await asyncio.to_thread(_pin, engine.settings, frontend.inputs.tokenizer, address, name, revision)
        await engine.stage_weights(version)
    except LoadError as error:
        message = f"The weights in {address!r} cannot be loaded, so the present ones stay: {error.cause}"
        raise RequestError(message, "model_path") from error
    last = await versions.get()
    # The clock keeps apart two updates that different ingresses make at once.
    version = replace(version, serial=max(time.time_ns(), last.serial + 1 if last else 1))
    await versions.put(version)
    logger.info("New requests for %s get the weights %s, from %s", frontend.name, version.name, version.address)
    try:
        await engine.switch_weights(version)
    except Exception as error:  # the update holds, since an engine also loads a version when a request needs it
        logger.warning("An engine has not loaded the weights %s yet: %s", version.name, error)
    return version.name


def _pin(
    config: EngineConfig, tokenizer: Tokenizer, address: str, name: str | None, revision: str | None
) -> WeightVersion:
    checkpoint = find_weights(config, address, revision)
    with loading("weights"):
        checkpoint.snapshot.check_current()
        has_tokenizer = (checkpoint.folder / "tokenizer.json").exists()  # trainers often save none
        if has_tokenizer and Tokenizer(checkpoint.folder).vocabulary() != tokenizer.vocabulary():
            raise ValueError("its tokenizer has another vocabulary than the running model's")
        digest = weights_digest(checkpoint)
    pinned = checkpoint.pinned
    return WeightVersion(name or digest[:12], str(pinned["model"]), pinned["revision"], digest, serial=0)
