#!/bin/bash
# Stands in for the entry point of AWS's TensorFlow images.
set -e
exec "$@"
