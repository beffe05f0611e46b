extends: roce
env: {NCCL_IB_TC: 106}
