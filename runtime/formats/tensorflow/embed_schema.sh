#!/bin/sh
# embed_schema.sh PROTOC PROTO OUTPUT: writes the descriptors of the file as a list of bytes for C++.
set -eu
"$1" --proto_path="$(dirname "$2")" --descriptor_set_out="$3.bin" "$2"
od -An -v -tu1 "$3.bin" | sed 's/[0-9][0-9]*/&,/g' >"$3"
