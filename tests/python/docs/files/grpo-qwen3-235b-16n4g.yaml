defaults: recipe.yaml
cluster: {num_nodes: 16, gpus_per_node: 4}
policy:
  model_name: Qwen/Qwen3-235B-A22B
  megatron_cfg: {expert_model_parallel_size: 16}
