#!/bin/sh
# checksum_sources.sh ROOT OUTPUT.cc
# Defines the checksum by which a weight cache is known to be of this build. The command, the
# libraries and the Python package agree on it if they were made from the same sources.
set -eu
sum=$(cd "$1" && find kernels runtime ops \( -name '*.cc' -o -name '*.h' \) | LC_ALL=C sort | xargs cat | cksum)
echo "namespace aliquot::internal { extern const char kSourceChecksum[] = \"$sum\"; }" > "$2"
