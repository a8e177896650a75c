"""Fields that would change the answer and are not supported, each with the values that leave it off."""

from typing import Any

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "ec_transfer_params": ({},),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # SGLang's and llama.cpp's
    "ebnf": ("",),
    "grammar": ("",),
    "json_schema": (),
    "lora_path": (),
    "max_new_tokens": (),
    "mirostat": (0,),
    "n_predict": (-1,),
    "regex": ("",),
    "repeat_penalty": (1,),
    "typical_p": (1,),
}

UNSUPPORTED_IN_CHAT: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "function_call": ("none",),
    "functions": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
}

# Chat's own, which /v1/responses and /v1/messages lack or spell another way.
ONLY_IN_CHAT: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "continue_final_message": (False,),
    "documents": ([],),
    "max_completion_tokens": (),
    "reasoning_effort": (),
    "truncate_prompt_tokens": (),
}
