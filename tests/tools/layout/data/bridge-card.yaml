# A made-up card in Megatron-Bridge's format.
title: example_moe
model: {hf_id: example/moe}
items:
  hf_to_megatron_gpu:
    status: verified
    command: ./convert.sh --nodes 1 --gpus-per-node 8 --tp 2 --ep 4 --etp 1
    last_verified: 2026-03-01
    expected_result: The checkpoint reloads.
  pretrain:
    H100:
      status: unverified
      command: null
      last_verified: null
      expected_result: A run must finish at EP64.
  sft:
    H100:
      status: verified
      enabled_features: {context_parallel_size: 2, moe_dispatcher: deepep}
      command: >
        ./train.sh --nodes 2 --gpus-per-node 8 --recipe example_sft_config
        model.expert_model_parallel_size=8 'dataset.blend=[["a b"],null]'
      last_verified: 2026-03-02
      expected_result: Twenty steps at EP4 in the old recipe's terms.
  pretrain_performance:
    GB200:
      status: verified
      command: ./train.sh --nodes 32 --gpus-per-node 4 --recipe example_gb200_config
      last_verified: 2026-03-03
      expected_result: >
        On 128 GB200 (32 nodes x 4 GPUs), PP=1/EP=64/CP=1/TP=1/DP=2, GBS/MBS 2048/1, with the HybridEP dispatcher.
    GB300:
      status: verified
      command: ./train.sh --nodes 32 --gpus-per-node 4 --recipe example_gb300_config --seq_length 4096
      last_verified: 2026-03-04
      expected_result: >
        Fifty steps finish at TP1/PP1/CP1/
        EP64/ETP1, GBS/MBS
        2048/1.
  pretrain_weak_scaling:
    GB300:
      status: verified
      last_verified: 2026-03-05
      expected_result: Each of 64 and 128 GPUs runs EP64 and MBS1.
      points:
        - {num_gpus: 64, global_batch_size: 1024, command: ./train.sh --nodes 16 --gpus-per-node 4}
        - {num_gpus: 128, global_batch_size: 2048, command: ./train.sh --nodes 32 --gpus-per-node 4}
