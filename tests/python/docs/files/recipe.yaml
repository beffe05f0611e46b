# A made-up recipe in NeMo-RL's format.
cluster: {num_nodes: 1, gpus_per_node: 2}
policy:
  model_name: Qwen/Qwen3-30B-A3B
  train_global_batch_size: 512
  train_micro_batch_size: 1
  megatron_cfg: {enabled: true, expert_model_parallel_size: 2, moe_token_dispatcher_type: alltoall}
