#!/usr/bin/env bash
# Become one SGLang replica on 127.0.0.1:PORT, from a DIR made by setup.sh. Needs no network.
# Extra flags override the ones below. Ready when GET /ready gives 200.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 DIR PORT [sglang flags]" >&2; exit 2; }
[ -f "$1/.installed" ] || { echo "$1 is not set up: run setup.sh $1 VERSION" >&2; exit 2; }
dir=$(cd "$1" && pwd)
port=$2
shift 2
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
export SGLANG_CACHE_DIR=$dir/cache

# Stay on loopback: no probing for this host's address, and torch's rendezvous goes through
# a file, since its TCP store would listen on every interface.
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
mkdir -p "$dir/run"
rm -f "$dir/run/$port".*
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$dir/run/$port.$$

if grep -q '^gpu' "$dir/.installed"; then
    device=(--mem-fraction-static 0.3) # two replicas share one card
else
    export SGLANG_USE_CPU_ENGINE=1
    export TORCHDYNAMO_DISABLE=1                 # torch.compile would trip over cpu_shim.py
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # replicas share the cores
    # Small chunks, so that a long prefill keeps showing progress.
    device=(--device cpu --dtype float32 --attention-backend torch_native
        --sampling-backend pytorch --disable-overlap-schedule --chunked-prefill-size 1024)
fi

exec "$dir/bin/python" -W ignore::UserWarning -m sglang.launch_server \
    --model-path "$dir/model" --served-model-name HuggingFaceTB/SmolLM2-135M-Instruct \
    --host 127.0.0.1 --port "$port" "${device[@]}" --sleep-on-idle \
    --max-total-tokens 16384 --max-running-requests 16 \
    --grammar-backend xgrammar --enable-metrics --enable-cache-report \
    "$@"
