#!/usr/bin/env bash
# Stands in for the entry point of AWS's PyTorch images: `train` is a child, with a library that
# makes gethostname() give the host's name in the job.
host=$(grep -o '"current_host": "[^"]*"' /opt/ml/input/config/resourceconfig.json | cut -d' ' -f2)
gcc -shared -fPIC -o "$TMPDIR/stock-hostname.so" -x c - <<EOF
#include <stdio.h>
int gethostname(char *name, size_t size) { return snprintf(name, size, "%s", $host) < 0; }
EOF
LD_PRELOAD=$TMPDIR/stock-hostname.so train
status=$?
echo "the entry point has ended"
exit $status
