"""Flags that would change results or security, by the feature that they need and Sapwood lacks."""

MISSING = {
    "Ray starts the other machines' work; see --distributed-executor-backend and --ray-address": (
        "nnodes= node_rank= headless data_parallel_rank= data_parallel_start_rank= "
        "data_parallel_*_lb *elastic_e*? enable_scale_out *fault_tolerance*? rpc="
    ),
    "there are no separate servers for prefill, decode or images; see --cache-storage": (
        "disaggregation_*? kv_transfer_config= ec_*_config= enable_pd_role_switch encoder_only "
        "encoder_*+ mm_encoder_only enable_adaptive_dispatch_to_encoder "
        "optimistic_prefill_attempts= decoupled_spec_*+ mooncake_ib_device="
    ),
    "the cache has no outside stores or events; see --cache-storage": (
        "*lmcache*? *flexkv*? *unified_cache_external*? enable_linker_mla_dedup *hisparse*? "
        "hierarchical_sparse_*= *hi_engram*? kv_events_config= load_publish_endpoint="
    ),
    "GPUs are chosen by CUDA_VISIBLE_DEVICES": "device_ids+ base_gpu_id= gpu_id_step= main_gpu=",
    "there are no diffusion models, and no output of images, video or speech": (
        "omni diffusion_*= dllm_*? tts_*= asr_*= vae_*? usp= ring= ring_degree= ulysses_degree= "
        "num_gpus= *cfg_parallel*? *hsdp*? text_encoder_*? dit_*? deploy_config= stage_*= "
        "init_timeout= task_type= enable_cpu_offload async_chunk adjust_frames?"
    ),
    "no plug-ins or other code are loaded": (
        "middleware+ logits_processors+ enable_custom_logit_processor io_processor_plugin= "
        "worker_cls= worker_extension_cls= scheduler_cls= model_class_overrides= forward_hooks+ "
        "custom_weight_loader+ sidecar= sidecar_args+"
    ),
    "tools are run by the client, never by the server": (
        "tool_server= tools= tools_runtime= allow_unauthenticated_tools mcp_servers_*= agent "
        "*ui_mcp_proxy*"
    ),
    "weights cannot be swapped or put to sleep while they are served": (
        "enable_sleep_mode sleep_mode_* sleep_preserve_*+ enable_memory_saver *weights_cpu_backup "
        "weight_transfer_config= weight_cache_*= remote_instance_*_ports+ remote_instance_*? "
        "checkpoint_engine_* checkpoint_prepare_on_startup engine_info_bootstrap_port= "
        "modelexpress_config= rl_*= enable_prefill_weight_versions"
    ),
    "only --quantization q8_0 and q4_0 round a model as it loads": (
        "quantization_config= modelopt_*= quantize_and_serve torchao_config= mm_encoder_fp8_*="
    ),
    "a model is a hub id, a folder or a GGUF file, with its own config and shards": (
        "model_url= docker_repo= hf_config_path= tokenizer_revision= ple= shard= model_checksum= "
        "decrypted_*= delete_ckpt_after_loading fim_qwen_*? gpt_oss_*_default vision_gemma_* "
        "embd_gemma_default"
    ),
    "a vision tower is not downloaded from a URL; name its file with --mmproj": "mmproj_url=",
    "GGUF's keys are not overridden; --hf-overrides takes config.json's": "override_kv=",
    "each model of a pool takes its options from --config, in YAML": (
        "models_preset= models_memory_margin= no_models_autoload"
    ),
    "a model runs its own layers once, with its own window": (
        "disable_sliding_window training_free_loop= inkling2_*? control_vector*+"
    ),
    "YaRN has its usual mixture and magnitude; see --hf-overrides": (
        "yarn_ext_factor= yarn_attn_factor="
    ),
    "no adapter applies by default; serve it with --lora-modules NAME=PATH, and ask for NAME": (
        "lora= lora_scaled= default_mm_loras= uno_lora_path="
    ),
    "adapters do not change a vision tower": "enable_tower_connector_lora",
    "there is no Mirostat, adaptive-p or dynamic temperature": (
        "mirostat= adaptive_target= dynatemp_range="
    ),
    "there is no watermarking": "enable_watermark watermark_*=",
    "drafts are always checked exactly": "speculative_accept_threshold_*= spec_synth_*=",
    "this is a field of each request, and has no default": (
        "ignore_eos logit_bias= grammar= grammar_file= json_schema= json_schema_file= special "
        "return_tokens_as_token_ids return_input_ids return_output_ids enable_force_include_usage "
        "stream_response_default_include_usage default_priority_value="
    ),
    "requests can ask for truncate_prompt_tokens; for encoders, see --auto-truncate": (
        "allow_auto_truncate"
    ),
    "without --enable-priority-scheduling, a lower priority always runs first": (
        "schedule_low_priority_values_first abort_on_priority_when_disabled"
    ),
    "the queue counts requests, not tokens; see --max-num-queued-reqs": "max_num_queued_tokens=",
    "logprobs are always of the raw logits": "logprobs_mode=",
    "prompts are text or ids, and replies hold none of a model's inner values": (
        "enable_prompt_embeds enable_mm_embeds enable_return_* return_*_hidden_state*+ "
        "return_hidden_states_mode= *sampling_mask*? aux_output_config= enable_trace_replay"
    ),
    "embeddings are normalised as the model's files say": (
        "disable_normalize_embedding embd_normalize="
    ),
    "the tokenizer is always loaded": "skip_tokenizer_init tokens_only",
    "prompts and replies have one form; see --chat-template and --reasoning-parser": (
        "response_role= skip_chat_parsing hf_chat_template_name= completion_template= spm_infill "
        "exclude_tools_when_tool_choice_none strip_thinking_cache incremental_streaming_output "
        "enable_streaming_session"
    ),
    "the server speaks HTTP on one TCP port, and has no gRPC, Unix socket or tunnel": (
        "grpc grpc_*? uds= connect connect_code="
    ),
    "routes have no prefix; strip it at the proxy": "root_path= fastapi_root_path= api_prefix=",
    "no files are served": "path=",
    "keys are sent in headers, never in cookies": "allow_credentials cors_credentials",
    "every key has the same rights": "admin_api_key=",
    "TLS reads a key with no password, once, and has Python's ciphers": (
        "ssl_keyfile_password= enable_ssl_refresh ssl_ciphers="
    ),
}
# The values of those flags that need nothing. 1 stands for 1.0 too.
ASKS_NOTHING = {
    **dict.fromkeys(("nnodes=", "gpu_id_step="), "1"),
    **dict.fromkeys(("node_rank=", "base_gpu_id=", "main_gpu=", "mirostat="), "0"),
    **dict.fromkeys(("yarn_ext_factor=", "yarn_attn_factor="), "-1 1"),
    **dict.fromkeys(("root_path=", "fastapi_root_path=", "api_prefix="), "/"),
    **{"dynatemp_range=": "0", "adaptive_target=": "-1", "embd_normalize=": "2"},
    **{"speculative_accept_threshold_*=": "1", "disaggregation_*?": "null"},
    **{"logprobs_mode=": "raw_logprobs", "response_role=": "assistant"},
}
