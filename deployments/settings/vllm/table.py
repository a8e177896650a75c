"""What becomes of each option of `vllm serve`: those of vLLM 0.36, and earlier ones that recipes still have.

An option is written `name` if it is a switch, `name=` if it takes a value, and `name+` if it takes several.
A refused one is accepted when it is off or empty, and `name=a|b` also at these values, which ask for nothing new.
Options that have the name and meaning of one of our settings, such as `revision`, are not listed.
"""

from deployments.settings.vllm import values
from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS

ALIASES: dict[str, values.Reader] = {
    "served_model_name+": values.names,
    "api_key+": values.renamed("api_key"),
    "max_model_len=": values.context,
    "tensor_parallel_size=": values.renamed("tensor_parallel_shards"),
    "pipeline_parallel_size=": values.renamed("pipeline_parallel_stages"),
    "data_parallel_size=": values.renamed("replicas"),
    "api_server_count=": values.renamed("ingress_replicas"),
    "dtype=": values.dtype,
    "quantization=": values.quantization,
    "kv_cache_dtype=": values.kv_cache_dtype,
    "max_num_seqs=": values.at_most("max_num_sequence", MAX_STEP_SEQUENCES),
    "max_num_batched_tokens=": values.at_most("prefill_chunk_size", MAX_STEP_TOKENS),
    "enable_prefix_caching": values.switch("prefix_cache_mode", "radix", "disable"),
    "enforce_eager": values.switch("cuda_graphs", False, True),
    "device_memory_utilization=": values.renamed("gpu_memory_utilization"),
    "speculative_config=": values.speculation,
    "structured_outputs_config=": values.structured_outputs,
    "allowed_origins=": values.renamed("allow_origins"),
    "allowed_methods=": values.renamed("allow_methods"),
    "allowed_headers=": values.renamed("allow_headers"),
    "shutdown_timeout=": values.renamed("grace_period_s"),
    "lora_modules+": values.renamed("lora_modules"),
}

# Options that stand for one key of `speculative_config`.
SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-asc": "api_server_count",
    "-ep": "enable_expert_parallel",
    "-O": "optimization_level",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
}

# Each key ends the sentence "not needed, since ...".
NOT_NEEDED = {
    "no code of a model's repository is run": "trust_remote_code code_revision= model_impl=",
    "the chat template shows how the model calls tools and thinks": """
        enable_auto_tool_choice tool_call_parser= tool_parser_plugin= reasoning_parser= reasoning_parser_plugin=
        reasoning_config= enable_reasoning""",
    "the chat template shows which form of content it takes": "chat_template_content_format= interleave_mm_strings",
    "the tokenizer is read from tokenizer.json": """
        tokenizer_mode= renderer_num_workers= tokenizer_pool_size= tokenizer_pool_type= tokenizer_pool_extra_config=""",
    "the folder's files show how to load it": """
        config_format= safetensors_load_strategy= safetensors_prefetch_num_threads= safetensors_prefetch_block_size=
        model_loader_extra_config= ignore_patterns+ use_tqdm_on_load release_weight_page_cache pt_load_map_location=
        shuffle_safetensors_files max_parallel_loading_workers= allow_deprecated_quantization""",
    "an answer depends only on its request, which may have a seed": "seed= use_fp64_gumbel",
    "llguidance enforces every grammar": "guided_decoding_backend= guided_decoding_disable_fallback",
    "this is always so": """
        enable_prompt_tokens_details enable_request_id_headers exclude_tools_when_tool_choice_none""",
    "kernels are compiled for the model and the device": """
        optimization_level= compilation_config= performance_mode= cudagraph_capture_sizes+ max_cudagraph_capture_size=
        cuda_graph_sizes+ max_seq_len_to_capture= attention_backend= attention_config= disable_cascade_attn
        kernel_config= ir_op_priority= enable_flashinfer_autotune monokernel moe_backend= linear_backend=
        sparse_indexer_topk_backend= mamba_backend= mamba_ssu_algorithm= mamba_prefill_backend= gdn_prefill_backend=
        kda_prefill_backend= kda_decode_backend= use_replayssm replayssm_buffer_len= mm_encoder_attn_backend=
        enable_cumem_allocator enable_flash_late_interaction jit_monitor_mode= jit_monitor_verbose""",
    "the scheduler always prefills in chunks, and orders requests by fair shares and priority": """
        enable_chunked_prefill scheduling_policy= async_scheduling async_scheduling_depth= max_num_scheduled_tokens=
        long_prefill_token_threshold= long_prefill_token_threshold_adaptive max_num_partial_prefills=
        max_long_partial_prefills= pp_microbatch_min_tokens= disable_chunked_mm_input scheduler_reserve_full_isl
        watermark= prefill_schedule_interval= enable_prefill_hold prefill_hold_ttft_weight= prefill_hold_max_wait=
        cache_aware_admission_window= cache_aware_admission_threshold= stream_interval= num_scheduler_steps=
        scheduler_delay_factor= num_lookahead_slots= multi_step_stream_outputs disable_async_output_proc""",
    "the cache has pages of 16 tokens, lays itself out for the model, and never swaps": """
        block_size= swap_space= preemption_mode= use_v2_block_manager enable_extensible_kv_cache
        prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit= kv_sharing_fast_prefill
        swa_bounded_replay disable_hybrid_kv_cache_manager mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_block_size=
        mamba_cache_mode= enable_mamba_shared_prefix_checkpoint enable_mamba_cache_stochastic_rounding
        mamba_cache_philox_rounds= calculate_kv_scales""",
    "every layer has the same --kv-cache-dtype; set that to auto if some must stay exact": """
        kv_cache_dtype_skip_layers+""",
    "Ray places and connects the shards": """
        distributed_executor_backend= worker_use_ray engine_use_ray master_addr= master_port=
        distributed_timeout_seconds= cpu_distributed_timeout_seconds= numa_bind numa_bind_nodes+ numa_bind_cpus+
        data_parallel_backend= data_parallel_size_local= data_parallel_address= data_parallel_rpc_port=
        data_parallel_coordinator_startup_timeout_seconds= data_parallel_supervisor_port=
        dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s= dp_supervisor_probe_failure_threshold=
        dp_sync_interval= disable_nccl_for_dp_synchronization disable_custom_all_reduce enable_shm_tensor_arena
        disable_frontend_multiprocessing""",
    "a replica's ranks split every layer, experts included": """
        enable_expert_parallel enable_ep_weight_filter all2all_backend= all2all_timeout_seconds= enable_eplb
        eplb_config= expert_placement_strategy= enable_dbo ubatch_size= dbo_decode_token_threshold=
        dbo_prefill_token_threshold= dbo_schedule= enable_hc_sp enable_batch_sharded_sampling mm_encoder_tp_mode=
        dcp_comm_backend= dcp_q_replicate dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size=""",
    "a shard that dies or hangs is always replaced": "enable_fault_tolerance fault_tolerance_config= watchdog_config=",
    "images are limited by --max-image-bytes and the context, and not by their number": """
        limit_mm_per_prompt= language_model_only skip_mm_profiling""",
    "the engine caches encoded images by itself": """
        mm_processor_cache_gb= mm_processor_cache_type= disable_mm_preprocessor_cache mm_hasher_algorithm=
        mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name= mm_tensor_ipc= mm_processor_device=
        mm_ipc_gpu_memory_gb= mm_device_do_normalize encoder_cache_size=""",
    "the log has no requests or statistics, which /metrics and the trace have instead": """
        enable_log_requests enable_log_outputs enable_log_deltas max_log_len= disable_log_stats log_error_stack
        aggregate_engine_logging enable_logging_iteration_details log_level= logging_config= log_config_file=
        uvicorn_log_level= disable_uvicorn_access_log disable_access_log_for_endpoints= collect_detailed_traces+
        show_hidden_metrics_for_version= kv_cache_metrics kv_cache_metrics_sample= custom_histogram_buckets=
        cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing""",
    "there is no Swagger page, only /openapi.json": "disable_fastapi_docs enable_offline_docs",
    "an idle stream always gets keep-alive comments": "sse_keep_alive_interval=",
    "Serve's proxy handles connections": "h11_max_incomplete_event_size= h11_max_header_count=",
    "vLLM's environment variables are not read, except VLLM_API_KEY": "fail_on_environ_validation",
    "adapters are kept and split in one way, which follows the base's format and --max-loras": """
        max_cpu_loras= lora_dtype= lora_split_k_reduction= fully_sharded_loras specialize_active_lora""",
    "it only tunes a feature that is not here": """
        max_expert_lora_rank= max_lora_cls_labels= lora_extra_vocab_size=
        sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names+ enable_nccl_comm_suspend
        offload_backend= offload_num_in_group= offload_prefetch_step= kv_offloading_backend=
        max_num_inflight_kv_loads= max_async_kv_loads_per_step= elastic_ep_max_dp_size= video_pruning_method=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap cohere_is_reasoning_model
        cohere_format= endpoint_plugin_stop_timeout=""",
}

# Each key says what to use instead.
REFUSED = {
    "use --max-total-sequence-length, the tokens that the KV cache holds": """
        kv_cache_memory_bytes= num_gpu_blocks_override=""",
    "use --max-num-seqs": "max_num_active_seqs=",
    "use --max-queued-requests, which counts only the requests that wait": """
        max_num_queued_reqs= max_num_queued_tokens=""",
    "nothing is offloaded; use more shards or --quantization q4, and see `shardserve plan`": """
        cpu_offload_gb=0 cpu_offload_params+ offload_group_size=0 offload_params+ kv_offloading_size=0""",
    "use --quantization q8 or q4, or a quantized checkpoint": """
        quantization_config= quantization_param_path= mm_encoder_attn_dtype= mm_encoder_fp8_scale_path=
        mm_encoder_fp8_scale_save_path=""",
    "join the nodes with `ray start`, and run one `shardserve serve` on the head": """
        nnodes=1 node_rank=0 headless headless_client_handshake_address= data_parallel_rank=
        data_parallel_start_rank=0 data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb""",
    "use --tensor-parallel-size or --pipeline-parallel-size": """
        decode_context_parallel_size=1 prefill_context_parallel_size=1""",
    "use a range of --replicas, such as 1-4": "enable_elastic_ep",
    "use --replicas 0-1, which frees an idle model's memory": "enable_sleep_mode checkpoint_prepare_on_startup",
    "each replica does all of a request's work; use --replicas": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config= ec_manager_config=
        mm_encoder_only mm_tensor_refs_config= model_share_config= enable_scale_out""",
    "use --device cuda:N, or set CUDA_VISIBLE_DEVICES": "device_ids=",
    "set HF_TOKEN, or run `hf auth login`": "hf_token=",
    "set HF_HUB_CACHE": "download_dir=",
    "leave it out, since the folder's files show how to load it": """
        load_format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|mistral|gguf""",
    "the tokenizer is the model's; leave it out, or put the tokenizer's files in a copy of the model's folder": """
        tokenizer= tokenizer_revision=""",
    "make the change in config.json, in a copy of the model's folder": """
        hf_overrides= hf_config_path= rope_scaling= rope_theta= disable_sliding_window model_class_overrides=
        engram_config=""",
    "send the values in each request, or change generation_config.json in a copy of the model's folder": """
        generation_config=auto override_generation_config=""",
    "make the change in preprocessor_config.json, in a copy of the model's folder": """
        mm_processor_kwargs= trust_request_mm_kwargs""",
    "send chat_template_kwargs in each request, or use --chat-template": """
        default_chat_template_kwargs= reasoning_effort_map= trust_request_chat_template response_role=assistant
        anthropic_disabled_thinking_effort=auto""",
    "set strict on a request's tools": "tool_strict_level=auto",
    "let the client run the tools": "tool_server=",
    "send logit_bias, allowed_token_ids or bad_words in each request": """
        masked_token_ids+ logits_processors+ logits_processor_pattern=""",
    "a request gets up to 20 logprobs, of the model's own distribution; leave it out": """
        max_logprobs=20 logprobs_mode=raw_logprobs""",
    "send return_tokens_as_token_ids in each request": "return_tokens_as_token_ids",
    "send stream_options.include_usage in each request": "enable_force_include_usage",
    "send token ids as the prompt of /v1/completions": """
        skip_tokenizer_init tokens_only enable_prompt_token_ids enable_prompt_embeds enable_mm_embeds""",
    "send images as data URLs": "allowed_local_media_path=",
    "use --image-fetch-timeout-s 0 to fetch nothing; by default, only public addresses are fetched": """
        allowed_media_domains+""",
    "video and audio are not supported; leave it out": "media_io_kwargs= video_pruning_rate=0",
    "only text generation, embeddings and reranking are served; keep vLLM for this model": """
        runner=auto|generate|pooling convert=auto|none task=auto|generate|embed|embedding|score
        diffusion_config= omni""",
    "pooling is read from the folder's sentence-transformers files": "pooler_config= override_pooler_config=",
    "an adapter is applied whole, and only to attention and dense MLPs; give any other as MODEL": """
        lora_target_modules+ default_mm_loras= enable_tower_connector_lora
        enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras""",
    "use --allow-weight-updates, which loads new weights from files": "weight_transfer_config=",
    "put a reverse proxy in front, which does this": """
        ssl_keyfile= ssl_certfile= ssl_ca_certs= ssl_cert_reqs=0 ssl_ciphers= enable_ssl_refresh root_path=
        max_tokenize_tokens=""",
    "use HTTP on --host and --port": "uds= grpc grpc_port=",
    "bind deployments.app.build_service into a Serve deployment of your own": "middleware= io_processor_plugin=",
    "read /metrics, or run `shardserve trace`": """
        enable_server_load_tracking enable_per_request_metrics per_request_spec_decode_metrics=none profiler_config=
        ray_workers_use_nsight""",
    "use /tokenize and /detokenize": "enable_tokenizer_info_endpoint",
    "system_fingerprint is always a digest of what decides the answer; leave it out": """
        fingerprint_mode=full|hash fingerprint_value=""",
    "this part of vLLM has no counterpart here; leave it out, or keep vLLM": """
        worker_cls=auto worker_extension_cls= scheduler_cls= additional_config= watermark_config= aux_output_config=
        enable_return_routed_experts return_sampling_mask enable_trace_replay""",
}
