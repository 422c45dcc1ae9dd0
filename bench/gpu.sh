#!/usr/bin/env bash
# Builds, tests and benchmarks nf4fuse on this machine's GPU, offline and within ten minutes.
#
#   bench/gpu.sh OUTDIR [WHEEL...]
#
# It uses the installed torch, triton, pytest, setuptools, cmake, ninja and pybind11, and installs
# nothing for good. Name wheels, such as bitsandbytes', to add them for this run. Every step has a
# time limit, and a failed one does not stop the rest. With no GPU it rehearses them on the CPU.
set -u

if [ $# -lt 1 ] || [[ $1 == -* ]]; then
  echo "usage: bench/gpu.sh OUTDIR [WHEEL...]" >&2
  exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
shift
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python}
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1 HF_HUB_OFFLINE=1
failures=0
rm -f "$out"/{summary.txt,{setup,check,tests,throughput,qkv,attention,sanitizer,tiles}.log,{qkv,attention,tiles}.json}

say() { echo "$*" | tee -a "$out/summary.txt"; }

# step NAME SECONDS COMMAND... The first word of NAME names the log.
step() {
  local name=$1 limit=$2 start=$SECONDS result=ok
  shift 2
  ((limit <= 590 - start)) || limit=$((590 - start))
  if ((limit < 5)); then
    result="FAILED: no time left"
  else
    timeout --kill-after 3 "$limit" "$@" >>"$out/${name%% *}.log" 2>&1 || result="FAILED with status $?"
  fi
  [ "$result" = ok ] || failures=$((failures + 1))
  say "$name: $result ($((SECONDS - start)) s)"
}

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  step "setup of the machine" 20 "$python" -m torch.utils.collect_env
  sweep=("$python")
else
  say "no GPU: this is a rehearsal on the CPU"
  sweep=(env TRITON_INTERPRET=1 "$python")
fi

install=("$python" -m pip install --no-index --no-deps --no-build-isolation --target "$work/site")
[ $# -eq 0 ] || step "setup of the wheels" 60 "${install[@]}" "$@"
mkdir "$work/source" # pip would leave its build in the tree
cp -a "$root"/{csrc,kernels,python,CMakeLists.txt,setup.py,pyproject.toml,README.md,LICENSE} "$work/source"
step "setup of nf4fuse" 100 "${install[@]}" "$work/source"

pytest=("$python" -m pytest -q -p no:cacheprovider "$root/tests")
workers=() # most of the time goes to compiling
if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n auto --maxprocesses 8); fi
step check 70 "$python" -m nf4fuse check --dtype float16
step tests 240 "${pytest[@]}" "${workers[@]}" -m triton
if "$python" -c 'import accelerate, bitsandbytes, transformers' 2>/dev/null; then
  step "throughput of a Llama-2-70B block" 90 \
    "$python" -m nf4fuse throughput "$root/bench/configs/Llama-2-70B" --seconds 30 --json
else
  say "throughput: skipped, it needs transformers, accelerate and bitsandbytes"
fi
step qkv 120 "$python" "$root/bench/qkv.py" --seconds 0.2 --json "$out/qkv.json"
step attention 180 "$python" "$root/bench/attention.py" --seconds 0.1 --json "$out/attention.json"
if command -v compute-sanitizer >/dev/null; then
  # Without torch's caching allocator, each tensor's own bounds are checked.
  step sanitizer 70 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --error-exitcode 1 "${pytest[@]}" -k test_each_kernel_on_the_device
else
  say "sanitizer: skipped, compute-sanitizer is not on PATH"
fi
step tiles 200 "${sweep[@]}" "$root/bench/tiles.py" --minutes 2 --json "$out/tiles.json"

say "$failures step(s) failed; logs are in $out"
((failures == 0))
