"""Flags that only tune another engine, by the reason why they have no effect here.

A flag that is spelled out, though a pattern covers it too, can then be shortened to a prefix.
"""

UNUSED = {
    # Loading.
    "no code of a model's is ever run": "trust_remote_code code_revision= model_impl=",
    "config.json and tokenizer.json are always used": (
        "tokenizer_mode= config_format= model_config_parser="
    ),
    "weights are mapped only when memory is short; see --load-format": (
        "mlock mmap no_mmap direct_io load_mode= lazy_mode= repack check_tensors safetensors_*= "
        "model_loader_extra_config= weight_loader_*? ignore_patterns= use_tqdm_on_load "
        "pt_load_map_location= max_parallel_loading_workers= startup_weight_load_mode= "
        "allow_deprecated_quantization"
    ),
    "a model's files say whether it reranks": "reranking rerank",
    # Memory.
    "a page is 16 tokens": "block_size= page_size= c128_page_size= prefix_match_unit=",
    "what does not fit on a GPU runs on the CPU; see --n-cpu-moe and --n-gpu-layers": (
        "*offload_params+ cpu_offload_gb= offload_*= ple_offload_*? override_tensor= "
        "n_cpu_ffn= moe_cache_*= kv_offload op_offload no_host mmproj_offload "
        "mmproj_device= *paged_experts*? kt_*="
    ),
    "several GPUs take equal shares; see --pipeline-parallel-size and --tensor-parallel-size": (
        "split_mode= tensor_split="
    ),
    "the cache takes what memory is left; see --kv-cache-memory-bytes": (
        "fit_target= fit_ctx= cache_ram= num_gpu_blocks_override= num_reserved_decode_tokens="
    ),
    "all requests and layers share one cache, which places its own checkpoints": (
        "kv_unified cache_idle_slots slot_prompt_similarity= swa_full swa_*? *_swa_*? *mamba*? "
        "ctx_checkpoints= swa_checkpoints= checkpoint_min_step= checkpoint_every_n_tokens= "
        "defrag_thold= disable_hybrid_kv_cache_manager hybrid_cache_*= *replayssm*? "
        "prefix_cache_retention_interval= enable_unified_memory enable_session_radix_cache "
        "disable_chunked_prefix_cache prefill_only_disable_kv_cache enable_page_major_kv_layout "
        "kv_sharing_fast_prefill"
    ),
    "--kv-cache-dtype is for every layer, and needs no scales from elsewhere": (
        "kv_cache_dtype_skip_layers+ calculate_kv_scales quantization_param_path= *indexer*_dtype= "
        "prefill_kv_cache_dequant_dtype="
    ),
    "a preempted request is computed again": "swap_space= preemption_mode= retraction_policy=",
    "pages are always written through": "hicache_write_policy=",
    "reads go on while they beat computing": "hicache_storage_prefetch_*=",
    "there is one way to keep and copy pages": (
        "hicache_*= radix_eviction_*= prefix_caching_hash_algo= cache_reuse="
    ),
    "--cache-storage keeps prefixes on a disk, with no call to save them": "slot_save_path=",
    "the context is never shifted": "context_shift no_context_shift keep=",
    # Scheduling and kernels.
    "there is one scheduler, which always obeys priorities and runs long prompts in chunks": (
        "scheduling_policy= schedule_policy= schedule_conservativeness= enable_chunked_prefill "
        "async_scheduling disable_overlap_schedule enable_mixed_chunk max_prefill_tokens= "
        "num_scheduler_steps= long_prefill_* long_prefill_token_threshold= max_*_partial_prefills= "
        "stream_interval= cont_batching batch_size= ubatch_size= max_num_scheduled_tokens= "
        "max_num_active_seqs= max_running_requests_cap= scheduler_*? watermark= "
        "prefill_*_interval*= prefill_max_requests= enable_dynamic_chunking *uniboost*? "
        "num_continuous_decode_steps= min_free_slots_delay= shortest_prefill_aging_factor= "
        "disable_priority_preemption priority_scheduling_preemption_threshold= performance_mode= "
        "disable_chunked_mm_input batch_notify_size= sleep_on_idle prefill_delayer_*+ "
        "enable_prefill_delayer"
    ),
    "threads place themselves; see --threads, taskset and nice": (
        "threads_batch= cpu_mask*= cpu_range*= cpu_strict*= prio= prio_batch= poll= poll_batch= "
        "numa= numa_bind numa_bind_*+ numa_node+"
    ),
    "a draft is one chain, whose length follows its gain; see --speculative-config": (
        "speculative_*? spec_default spec_draft_*? spec_ngram_*= draft_min= draft_n_min= "
        "draft_p_*= *_draft? lookup_cache_*= enable_multi_layer_eagle ngram_prompt_lookup_*="
    ),
    "a model's own MTP head drafts unasked": "enable_mtp",
    "grammars always use llguidance": "guided_decoding_backend= grammar_backend=",
    "JSON under a schema has fixed separators": "constrained_json_*?",
    "tensor, pipeline and expert parallelism have no other settings": (
        "disable_custom_all_reduce enable_p2p_check "
        "enable_ep_* ep_*= expert_*= max_ep_size= *eplb*? deepep_*= "
        "fuseep_mode= enable_deepep_moe init_expert_location= moe_*_size= *dwdp_size= "
        "moe_data_parallel_size= *context_parallel_size= dcp_*? cp_*= attn_*_size= "
        "attention_data_parallel_size= enable_*_cp *_cp_mode= enable_cp_* enable_dp_* *_attn_tp*? "
        "*_lm_head_all_to_all lm_head_vp_size= shared_experts_*= *layernorm_sp*? enable_hc_sp "
        "enable_dbo dbo_*= dp_sync_interval= *_batch_overlap tbo_*= *nccl*? *symm_mem "
        "enable_mscclpp *allreduce*? *all_reduce boundary_reduction= enable_quant_communications "
        "enable_kv_cache_sharding enable_dsa_cache_layer_split enable_batch_sharded_sampling "
        "enable_shm_tensor_arena enable_waterfill enable_scattered_sconv fully_sharded_loras "
        "mm_encoder_tp_mode= mm_enable_dp_encoder master_addr= master_port= dist_init_addr= "
        "dist_timeout= *distributed_timeout_seconds= pp_*= gated_launch_port="
    ),
    "replicas are Ray's actors; see --ray-address and --routing": (
        "data_parallel_size_local= data_parallel_address= data_parallel_rpc_port= "
        "data_parallel_supervisor_port= dp_supervisor_*= load_balance_method="
    ),
    "there is one set of kernels, and nothing is compiled at start-up but those": (
        "attention_backend= sampling_backend= lora_backend= *_backend= enable_torch_compile "
        "flash_attn? compilation_config= optimization_level= attention_config= kernel_config= "
        "additional_config= ir_op_priority= *torch_compile*? cuda_graph_bs*+ "
        "cudagraph_capture_sizes+ *cuda_graph*? *cudagraph*? max_seq_len_to_capture= *flashinfer*? "
        "context_bucket= warmup warmups= skip_server_warmup triton_attention_*= *_fusion "
        "enable_fused_* enable_*kernel enable_*indexer enable_flashmla* enable_lean_attention "
        "enable_tf32_matmul enable_fp32_lm_head *megamoe disable_cascade_attn dsa_*= "
        "use_fp64_gumbel backend_sampling moe_ascend_ops_config= jit_monitor_*? gc_*+ "
        "enable_cumem_allocator enable_flash_late_interaction engram_config= enable_mis "
        "flashinfer_autotune_skip_ops+ mlx_enable_sampling"
    ),
    # Requests.
    "the order of sampling steps is fixed": "samplers= sampler_seq= sampling_seq=",
    "it tunes a sampler that is off": "mirostat_lr= mirostat_ent= dynatemp_exp= adaptive_decay=",
    "tools and reasoning are always on": (
        "enable_auto_tool_choice jinja enable_reasoning enable_strict_thinking tool_strict_level="
    ),
    "a model's formats of calls and reasoning are read from its chat template": (
        "*_parser_plugin= reasoning_config= cohere_*? anthropic_disabled_thinking_effort="
    ),
    "thinking that reaches its budget is only closed": "reasoning_budget_message=",
    "a request continues its last message if it sets continue_final_message": "prefill_assistant",
    "content may always be a string or a list of parts": (
        "chat_template_content_format= interleave_mm_strings"
    ),
    "a request cannot bring a template or an image processor's settings": "trust_request_*",
    "only -r and --dry-sequence-breaker take escapes, and always do": "escape",
    "a request may always have 20 logprobs": "max_logprobs=",
    "a request may always have 32 images, and no audio or video": (
        "limit_mm_per_prompt= limit_mm_data_per_request= enable_multimodal video_*= "
        "media_io_kwargs="
    ),
    "images come as data URLs, or from --allowed-media-domains": (
        "allowed_local_media_path= allowed_local_media_paths+ allow_local_media_files media_path= "
        "media_allow_private_urls allow_private_media_hosts media_url_*="
    ),
    "an image's size is set in pixels, by --mm-processor-kwargs": (
        "image_min_tokens= image_max_tokens= mm_process_config="
    ),
    "there is one way to encode images, and 256 MiB of encodings are kept": (
        "mm_*? *_mm_*? mtmd_batch_max_tokens= enable_precise_embedding_interpolation "
        "disable_fast_image_processor enable_token_space_processor"
    ),
    "an adapter keeps its own type on a CPU, and takes --dtype on a GPU": "lora_dtype=",
    "adapters may change any projection": "lora_target_modules+",
    "there is one way to load and apply adapters": (
        "*lora_eviction_policy= enable_lora_overlap_loading max_lora_chunk_size= *_outer_loras "
        "lora_use_virtual_experts lora_strict_loading lora_drain_wait_threshold= "
        "specialize_active_lora enable_*moe*_lora* lora_init_without_apply max_lora_cls_labels="
    ),
    # The server.
    "one process serves HTTP/1.1, with fixed limits": (
        "api_server_count= tokenizer_worker_num= detokenizer_worker_num= threads_http= "
        "renderer_num_workers= timeout= *batch_tokenizer*? *_tokenizer_batch_* h11_*= *http2*? "
        "reuse_port sse_*_interval= enable_http_worker_reuseport disable_frontend_multiprocessing"
    ),
    "the playground and the routes are always there, and a key guards them": (
        "webui no_webui ui ui_config*= webui_config*= slots props *_fastapi_docs "
        "enable_offline_docs enable_tokenizer_info_endpoint enable_response_store tags= "
        "file_storage_path= weight_version= fingerprint_*="
    ),
    "a page from --allowed-origins may use any method and header": (
        "allowed_methods+ allowed_headers+ cors_methods= cors_headers="
    ),
    "cached tokens are always reported": "enable_prompt_tokens_details enable_cache_report",
    "request ids are always sent": "enable_request_id_headers",
    "a pool always loads the model that a request names": "models_autoload",
    "there is no limit on a step's time": "watchdog_timeout= soft_watchdog_timeout=",
    "--otlp-traces-endpoint alone turns on one kind of trace; see OTEL_SERVICE_NAME": (
        "enable_trace collect_detailed_traces+ trace_modules= otlp_service_name="
    ),
    "prompts are never logged": (
        "disable_log_requests max_log_len= log_requests_level= log_requests_*+ enable_log_outputs "
        "enable_log_deltas log_prompts_dir="
    ),
    "/metrics is always on, with one set of series": (
        "metrics enable_metrics *_metrics? *_labels+ *_metrics_*? *_buckets+ bucket_*+ perf "
        "enable_server_load_tracking load_snapshot_publish_interval="
    ),
    "there is one log, on the standard error": (
        "log_*? uvicorn_log_level= *access_log *access_log_*+ *logging*? decode_log_interval= "
        "verbose verbosity= show_time_cost disable_access_log_for_endpoints="
    ),
    "there is no profiler, and nothing is dumped": (
        "profiler_config= *nvtx* ray_workers_use_nsight debug_*+ crash_dump_folder= kv_canary*= "
        "msprobe_dump_config= spec_trace_dir= fail_on_environ_validation"
    ),
}
