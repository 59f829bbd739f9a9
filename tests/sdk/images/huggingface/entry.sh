#!/usr/bin/env bash
# Stands in for the entry point of AWS's Hugging Face images.
. hf_optimizations.sh
exec bash -m start_with_right_hostname.sh "$@"
