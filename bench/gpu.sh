#!/usr/bin/env bash
# Checks, measures or tunes nf4fuse on this machine's GPU, offline and within ten minutes a stage.
#
#   bench/gpu.sh check|measure|tune OUTDIR [WHEEL...]
#
# A stage leaves OUTDIR/STAGE.txt, its summary, and OUTDIR/STAGE.tar.gz, its logs and results, which
# bench/report.py reads. A failed step does not stop the rest. With no GPU it is a rehearsal.
#
# It needs torch, triton, transformers, accelerate, bitsandbytes, peft and pytest (much faster with
# pytest-xdist), and installs nothing for good. Name the wheels of missing ones, to add them for this
# run. Unless nf4fuse's is among them, it is built with setuptools, cmake, ninja and pybind11.
set -u

if [ $# -lt 2 ] || [[ ! $1 =~ ^(check|measure|tune)$ ]]; then
  echo "usage: bench/gpu.sh check|measure|tune OUTDIR [WHEEL...]" >&2
  exit 2
fi
stage=$1
mkdir -p "$2" && out=$(cd "$2" && pwd) || exit 2
shift 2
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python}
work=$(mktemp -d) || exit 2
logs=$work/$stage
mkdir "$logs"
trap 'tar -czf "$out/$stage.tar.gz" -C "$work" "$stage"; rm -rf "$work"' EXIT
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
failures=0
: >"$out/$stage.txt"

say() { echo "$*" | tee -a "$out/$stage.txt"; }

# step NAME SECONDS COMMAND... A stage's limits, with 120 s for its setup, add up to under 590 s.
step() {
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  if timeout --kill-after 2 "$limit" "$@" >>"$logs/$name.log" 2>&1; then
    say "$name: ok ($((SECONDS - start)) s)"
  else
    say "$name: FAILED with status $? ($((SECONDS - start)) s)"
    say "$(tail -n 8 "$logs/$name.log" | cut -c -160)"
    failures=$((failures + 1))
  fi
}

# bench NAME SECONDS FLAG... runs bench/NAME.py.
bench() { step "$1" "$2" "$python" "$root/bench/$1.py" --json "$logs/$1.json" "${@:3}"; }

check() {
  local pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider "$root/tests") workers=()
  # Most of the time goes to compiling.
  if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n auto --maxprocesses 16); fi
  step tests 260 env OMP_NUM_THREADS=1 "${pytest[@]}" "${workers[@]}" -m triton "${few_tests[@]}"
  # A pass is remembered, which spares the other stages the check at first use.
  step check 90 xargs -P 3 -n 1 "$python" -m nf4fuse check --dtype <<<"float32 bfloat16 float16"
  if [ -n "$gpu" ] && command -v compute-sanitizer >/dev/null; then
    # Without torch's caching allocator, each tensor's own bounds are checked.
    step sanitizer 100 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
      "${pytest[@]}" -k test_each_kernel_on_the_device
  else
    say "sanitizer: skipped, it needs a GPU and compute-sanitizer"
  fi
}

measure() {
  bench generate 170 "${model[@]}" --dtypes bfloat16 float16 --parts decode prefill --seconds 0.1 \
    --batch-sizes 1 16 --prompt 128 --loop-tokens 16 "${lengths[@]}"
  bench products 100
  bench qkv 50 --shapes "$shape" --tokens 1 8 64 --seconds 0.03
  bench attention 50 --shapes "$shape" --seconds 0.02 "${keys[@]}"
  bench training 80 "${model[@]}" "${tokens[@]}" --works trainer --checkpointing off on --memory
}

tune() { bench tiles 460; }

gpu=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null) || gpu=
shape=Llama-3-8B few_tests=() model=("$root/bench/configs/Llama-3-8B" --random)
lengths=(--new-tokens 256 256 --prefill 1024) keys=() tokens=()
if [ -n "$gpu" ]; then
  say "$gpu"
else
  say "no GPU: this is a rehearsal on the CPU, and its times mean nothing"
  export TRITON_INTERPRET=1
  shape=SmolLM2-135M few_tests=(-k test_epilogue) model=("$root/bench/configs/miniature" --random)
  lengths=(--new-tokens 4 4 --prefill 16) keys=(--cached 16 --prefill 16) tokens=(--tokens 16)
fi

install=("$python" -m pip install --no-index --no-deps --no-build-isolation --target "$work/site")
[ $# -eq 0 ] || step wheels 20 "${install[@]}" "$@"
if [ ! -d "$work/site/nf4fuse" ]; then
  mkdir "$work/source" # pip would leave its build in the tree
  cp -a "$root"/{csrc,kernels,python,CMakeLists.txt,setup.py,pyproject.toml,README.md,LICENSE} "$work/source"
  step build 80 "${install[@]}" "$work/source"
fi
# The tests would skip what they cannot import, and pass.
step packages 20 "$python" -c 'import importlib.metadata as m, sys; [m.version(n) for n in sys.argv[1:]]' \
  accelerate bitsandbytes peft transformers triton

case $stage in
check) check ;;
measure) measure ;;
tune) tune ;;
esac
say "$failures step(s) failed in $SECONDS s; the logs are in $out/$stage.tar.gz"
((failures == 0))
