format: crossdock-card
format_version: 1
date: "2026-12-31"
hardware: null
recipe:
  name: recipe
  framework: megatron
layout:
  world: 2
  gpus_per_node: 2
  tp: 1
  pp: 1
  vp: 1
  cp: 1
  ep: 2
  etp: 1
  gbs: 8
  mbs: 1
  sequence_parallel: false
  dispatcher: allgather
  ranks_per_domain: null
  first_stage_layers: null
  last_stage_layers: null
  pipeline_layout: null
  dp: 2
  expert_dp: 1
shape:
  sequence_length: null
  hidden: 64
  experts: 4
  topk: 2
  layers: null
  heads: null
  expert_groups: null
  chosen_groups: null
environment: {}
verification:
  command: probe
  verdict: PASS
  ranks: 2
  nodes: 2
  device: cpu
  provider: net
  loopback: true
  digest: bf3f39b8a4501bf2
  shape:
    tokens: 8
    hidden: 64
    experts: 4
    topk: 2
    dtype: bf16
    layout: expert
    reduction: exact
  versions:
    crossdock: "0.1.0"
    fabric: "libfabric 1.17"
    torch: null
  figures:
    rounds: 3
    rows_received: 1090
    wrong_arrivals: 0
    tokens_returned: 1058
    dropped: 0
    beyond_tolerance: 0
    wrong_bits: 0
    worst_error: 0.00537279380033037
    bytes_sent: 8450744
    counter_growth: 8470316
  environment: {}
