# A made-up config in Megatron-Bridge's format.
model:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  expert_model_parallel_size: 64
  expert_tensor_parallel_size: 1
  num_moe_experts: 256
  seq_length: 4096
train: {global_batch_size: 2048, micro_batch_size: 1}
