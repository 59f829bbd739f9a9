#!/usr/bin/env bash
# Stands in for the defaults of AWS's Hugging Face images, which yield to the user's variables.
echo "setting the defaults"
export TOKENIZERS_PARALLELISM=${TOKENIZERS_PARALLELISM:-false}
export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}
