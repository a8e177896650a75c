"""What vLLM's replies say about a prompt: `prompt_token_ids` and `prompt_logprobs`."""

from deployments.frontend.delta import token_text
from deployments.frontend.output_processor import OutputProcessor
from deployments.frontend.request import Json
from deployments.frontend.workers import check_job
from engine_worker.sampling.sampler import Sample
from engine_worker.text.tokenizer import Tokenizer


def prompt_fields(processor: OutputProcessor) -> Json:
    fields: Json = {"prompt_token_ids": processor.prompt} if processor.asked.return_token_ids else {}
    if (top := processor.asked.prompt_logprobs) is not None:
        positions = (_position(sample, top, processor.tokenizer) for sample in processor.prompt_scores)
        fields["prompt_logprobs"] = [None, *positions]
    return fields


def _position(sample: Sample, top: int, tokenizer: Tokenizer) -> Json:
    """The prompt's own token, and then the likeliest. A rank is known only among the engine's alternatives."""
    check_job()
    ranks = {token: rank for rank, (token, _) in enumerate(sample.top_logprobs, start=1)}
    return {
        str(token): {
            "logprob": logprob,
            "rank": ranks.get(token),
            "decoded_token": token_text(tokenizer.token_bytes(token)),
        }
        for token, logprob in [(sample.token_id, sample.logprob), *sample.top_logprobs[:top]]
    }
