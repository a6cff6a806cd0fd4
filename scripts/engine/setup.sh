#!/usr/bin/env bash
# Install real SGLang and a small model in DIR. Safe to run again.
#
#   setup.sh DIR VERSION [cpu|gpu]
#
#   PYTHON               the interpreter; the CPU recipe needs 3.11
#   STOKER_TORCH_INDEX   a package index with torch's CPU build, if pip's configuration has none
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 DIR VERSION [cpu|gpu]" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
version=$2
device=${3:-cpu}
pins=$here/sglang-$version.txt
python=${PYTHON:-$(command -v python3.11 || echo python3)}
torch_version=2.13.0
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

die() { echo "SGLang cannot run here: $*" >&2; exit 1; }
[ -f "$pins" ] || die "there is no recipe for version $version ($pins)"
[ "$(uname -s)" = Linux ] || die "it needs Linux"
if [ "$device" = cpu ]; then
    [ "$(uname -m)" = x86_64 ] || die "its CPU recipe needs x86-64"
    "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' ||
        die "its CPU recipe needs Python 3.11 (set PYTHON)"
fi

mkdir -p "$1"
dir=$(cd "$1" && pwd)
exec 9>"$dir/.lock"
flock 9
stamp="$device $(cat "$here"/{setup.sh,requirements.txt,cpu_shim.py,cpu_extras.py} "$pins" | sha256sum)"
[ "$(cat "$dir/.installed" 2>/dev/null)" != "$stamp" ] || exit 0
rm -f "$dir/.installed"

echo "Installing SGLang $version for the $device in $dir (a few minutes, once)" >&2
[ -x "$dir/bin/pip" ] || "$python" -m venv "$dir"
install=("$dir/bin/pip" install -qq --no-compile)
if [ "$device" = gpu ]; then
    "${install[@]}" "sglang==$version"
else
    "${install[@]}" --no-deps --only-binary :all: -r "$here/requirements.txt" -r "$pins"
    if ! "${install[@]}" --no-deps ${STOKER_TORCH_INDEX:+--extra-index-url "$STOKER_TORCH_INDEX"} \
        "torch==$torch_version+cpu" 2>/dev/null; then
        echo "No CPU build of torch on offer; taking the ordinary one (3 GB more)" >&2
        "${install[@]}" --no-warn-conflicts "torch==$torch_version"
        "$dir/bin/pip" uninstall -qqy triton # the real one looks for a GPU; the shim does not
    fi
    site=$("$dir/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    install -m 644 "$here"/cpu_{shim,extras}.py "$site"
    echo 'import cpu_shim, cpu_extras' >"$site/cpu_shim.pth"
    export SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1
fi

# The last import checks the installation and writes the bytecode that start-up needs.
SGLANG_CACHE_DIR=$dir/cache HF_HUB_DISABLE_PROGRESS_BARS=1 "$dir/bin/python" -W ignore - "$dir/model" <<'PY'
import sys
from huggingface_hub import hf_hub_download

# By name, because a Hub mirror may serve a repository's files and not its listing.
for name in (
    "config.json", "generation_config.json", "model.safetensors", "merges.txt",
    "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.json",
):
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=sys.argv[1])
import sglang.srt.entrypoints.http_server
PY
echo "$stamp" >"$dir/.installed"
