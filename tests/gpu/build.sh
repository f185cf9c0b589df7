#!/usr/bin/env bash
# build.sh FOLDER: builds what the GPU tests and the benchmarks need, for a machine without cargo.
set -eu -o pipefail
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/../.."

# copy NAME CARGO-ARGS...: builds one target, and copies its executable.
copy() {
  hack/portable-cargo build --profile dist --message-format=json-render-diagnostics "${@:2}" |
    grep -o '"executable":"[^"]*"' | cut -d'"' -f4 | xargs -d'\n' -I{} cp {} "$folder/$1"
}
copy comm --package rankwarden-comm --test comm
copy train --package rankwarden-comm --example train
copy peers --package rankwarden-comm --bench peers
copy sidecar --package rankwarden-sidecar --lib --tests
copy rankwarden --package rankwarden
hack/image.py --binary "$folder/rankwarden" --output "$folder/image.tar"
