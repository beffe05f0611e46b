# Written by the first release. Never change it: every later release has to open it.
format: crossdock-card
format_version: 1
date: "2026-12-25"
hardware: null
recipe:
  name: small
  framework: nemo-rl
layout:
  world: 4
  gpus_per_node: 2
  tp: 1
  pp: 1
  vp: 1
  cp: 1
  ep: 4
  etp: 1
  gbs: 16
  mbs: 1
  sequence_parallel: false
  dispatcher: "flex hybridep"
  ranks_per_domain: 2
  first_stage_layers: null
  last_stage_layers: null
  pipeline_layout: null
  dp: 4
  expert_dp: 1
shape:
  sequence_length: null
  hidden: null
  experts: null
  topk: null
  layers: null
  heads: null
  expert_groups: null
  chosen_groups: null
environment:
  NCCL_ALGO: Ring
verification:
  command: probe
  verdict: PASS
  ranks: 4
  nodes: 2
  device: cpu
  provider: net
  loopback: true
  digest: "1e31f0fb954fbda7"
  shape:
    tokens: 4
    hidden: 64
    experts: 128
    topk: 8
    dtype: bf16
    layout: expert
    reduction: exact
  versions:
    crossdock: "0.1.0"
    fabric: "libfabric 1.17"
    torch: null
  figures:
    rounds: 3
    rows_received: 1284
    wrong_arrivals: 0
    tokens_returned: 1060
    dropped: 0
    beyond_tolerance: 0
    wrong_bits: 0
    worst_error: 0.003838338032430416
    bytes_sent: 8491032
    counter_growth: 8880672
  environment: {}
