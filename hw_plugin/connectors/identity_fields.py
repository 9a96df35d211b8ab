"""What each field of vLLM's configuration can change. A field that is not listed changes anything.

tests/unit/test_identity.py fails when vLLM adds a field, so that someone decides where it belongs.
"""

from enum import IntEnum


class Reach(IntEnum):
    """The most that a setting can change. Each level includes those before it."""

    NOTHING = 0
    BITS = 1  # The rounding or layout of KV. Only the prompt cache promises the same bits.
    KV = 2
    ENCODER = 3  # A vision or audio encoder's outputs.


# By section, "" being VllmConfig itself. A field takes its section's reach unless it is listed.
_HARMLESS = {
    "": """aux_output_config compilation_config device_config ec_events_config ec_manager_config
        ec_transfer_config instance_id kernel_config kv_events_config kv_transfer_config
        logging_config model_share_config observability_config offload_config
        optimization_level performance_mode profiler_config reasoning_config scheduler_config
        shutdown_timeout structured_outputs_config watchdog_config watermark_config""",
    "attention_config": "sparse_mla_prefill_workspace_factor",
    "model_config": """allow_deprecated_quantization allowed_local_media_path allowed_media_domains
        checkpoint_prepare_on_startup enable_cumem_allocator enable_nccl_comm_suspend
        enable_prompt_embeds enable_sleep_mode enable_trace_replay enforce_eager generation_config
        hf_token io_processor_plugin logits_processors logprobs_mode masked_token_ids max_logprobs
        pooler_config renderer_num_workers return_sampling_mask served_model_name
        skip_tokenizer_init sleep_mode_backend sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names tokenizer tokenizer_mode tokenizer_revision
        use_fp64_gumbel""",
    "model_config.multimodal_config": """allow_missing_mm_embeddings enable_mm_embeds
        interleave_mm_strings language_model_only limit_per_prompt mm_encoder_only
        mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling""",
    # The prompt cache adds the layout that the sizes of blocks have led to.
    "cache_config": """_block_size_resolved _extensible_kv_cache_resolved block_size
        cache_hit_alignment_tokens effective_attention_block_size enable_extensible_kv_cache
        enable_mamba_shared_prefix_checkpoint enable_prefix_caching gpu_memory_utilization
        hash_block_size kv_cache_max_concurrency kv_cache_memory_bytes kv_cache_size_tokens
        kv_offloading_backend kv_offloading_size mamba_block_size mamba_page_size_padded
        num_cpu_blocks num_gpu_blocks num_gpu_blocks_override prefix_cache_retention_interval
        prefix_caching_hash_algo prefix_match_unit skip_page_size_padded
        user_specified_block_size""",
    "load_config": """device download_dir pt_load_map_location release_weight_page_cache
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        shuffle_safetensors_files use_tqdm_on_load""",
    # A request's adapter has an identity of its own.
    "lora_config": "default_mm_loras max_cpu_loras max_lora_cls_labels max_loras",
    "parallel_config": """_all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size
        _api_process_count _api_process_rank _coord_store_port _data_parallel_master_port_list
        _numa_bind_auto all2all_timeout_seconds assigned_physical_gpu_ids
        cpu_distributed_timeout_seconds data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
        data_parallel_master_port data_parallel_rank data_parallel_rank_local
        data_parallel_rpc_port data_parallel_size_local dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule disable_custom_all_reduce
        disable_nccl_for_dp_synchronization distributed_executor_backend
        distributed_timeout_seconds dp_sync_interval elastic_ep_max_dp_size
        enable_batch_sharded_sampling enable_dbo enable_elastic_ep enable_ep_weight_filter
        enable_fault_tolerance enable_shm_tensor_arena fault_tolerance_config is_moe_model
        master_addr master_port max_parallel_loading_workers nnodes node_rank numa_bind
        numa_bind_cpus numa_bind_nodes placement_group ray_runtime_env ray_workers_use_nsight
        ubatch_size worker_cls worker_extension_cls world_size""",
}
# identity.py counts what these have resolved to, since two spellings may mean the same.
_RESOLVED = {
    "": "additional_config quant_config speculative_config",
    "model_config": """config_format convert hf_config hf_config_path hf_overrides hf_text_config
        max_model_len model model_impl model_weights override_generation_config revision runner
        seed spec_target_max_model_len trust_remote_code word_embeddings_untied_by_checkpoint""",
    "cache_config": "cache_dtype",
    "load_config": "ignore_patterns load_format model_loader_extra_config",
    "lora_config": "lora_dtype",
}
_BITS = {
    "": "mamba_config num_hash_lookahead_tokens",
    "model_config.multimodal_config": """mm_device_do_normalize mm_encoder_attn_backend
        mm_encoder_tp_mode""",
    "cache_config": "kv_cache_layout kv_sharing_fast_prefill",
    "compilation_config": "custom_ops",
    "kernel_config": "ir_op_priority",
    "lora_config": """fully_sharded_loras max_expert_lora_rank max_lora_rank specialize_active_lora
        split_k_reduction""",
    "parallel_config": """all2all_backend cp_kv_cache_interleave_size data_parallel_size
        dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate decode_context_parallel_size
        enable_eplb enable_expert_parallel enable_hc_sp eplb_config expert_placement_strategy
        mori_ep_v2 pipeline_parallel_size prefill_context_parallel_size rank
        tensor_parallel_size""",
}
_KV = {
    "": "attention_config cache_config lora_config",
    "model_config": "disable_sliding_window",
}
_LEVELS = (
    (_HARMLESS, Reach.NOTHING),
    (_RESOLVED, Reach.NOTHING),
    (_BITS, Reach.BITS),
    (_KV, Reach.KV),
)

LISTED = {
    f"{section}.{name}".lstrip("."): reach
    for table, reach in _LEVELS
    for section, names in table.items()
    for name in names.split()
}
# These count field by field, and any other counts as one value.
SECTIONS = {section for table, _ in _LEVELS for section in table}


def reach_of(path: str) -> Reach:
    """Returns the reach of a field, such as "cache_config.block_size"."""
    return LISTED.get(path, reach_of(path.rpartition(".")[0])) if path else Reach.ENCODER
