#!/bin/sh
torchrun --nnodes 1 --nproc-per-node 2 pretrain_gpt.py --hidden-size 64 --num-experts 4 --moe-router-topk 2 \
  --expert-model-parallel-size 2 --global-batch-size 8 --micro-batch-size 1
