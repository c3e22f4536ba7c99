#!/usr/bin/env bash
# Builds everything, and starts a container through gpushim on a simulated host.
set -euo pipefail
cd "$(dirname "$0")/.."
. integration/scripts/tools.sh

if command -v apt-get >/dev/null; then
  need_packages gcc libc6-dev iproute2
  need_cni_plugins || echo "going on without the CNI plugins" >&2
fi
need_rust
cargo build --release --locked --workspace
as_root env PATH="$PATH" "$target/release/demo"
