#!/bin/sh
torchrun --nnodes 2 --nproc-per-node 8 pretrain_gpt.py --num-experts 64 --expert-model-parallel-size 8 \
  --global-batch-size 512 --micro-batch-size 1 --deterministic-mode
