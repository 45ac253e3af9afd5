#!/usr/bin/env bash
# whole_process.sh BUILD EIGHT PRETRAINED [CHART.svg]
#
# All the figures of whole processes, on one thread, and a chart of them. EIGHT is the folder that
# export_models.py wrote, and PRETRAINED that of export_pretrained.py. PYTHON names an interpreter
# with onnx, onnxruntime, openvino and matplotlib.
set -euo pipefail
if (($# < 3)); then
  sed -n '2,6s/^# \?//p' "$0" >&2
  exit 2
fi
build=$1 eight=$2 pretrained=$3
chart=${4:-$build/runtimes.svg}
export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH} OPENBLAS_NUM_THREADS=1

compare() {
  "${PYTHON:-python3}" "$(dirname "$0")/compare_runtimes.py" --skip 'ONNX Runtime, no arena' "$@"
}

compare "$pretrained"/{minilm,distilgpt2,smollm2,whisper_encoder,resnet50,denoiser}.onnx \
  --skip 'aliquot --prefer memory' --rounds 3 --chart "$chart"
compare "$eight"/*.onnx --skip 'aliquot --cache-dir' --rounds 10

cache=$(mktemp -d)
trap 'rm -r "$cache"' EXIT
decode=("$build/aliquot" run "$pretrained/smollm2.onnx" --cache-dir "$cache" --state)
"${decode[@]}" > /dev/null
half=$(($(cat "$pretrained"/smollm2.onnx* | wc -c) / 2048))
echo -e "\nsmollm2 decodes 50 tokens under ulimit -d $half, which is half its file:"
(ulimit -d "$half" && "${decode[@]}" --repeat 50)
