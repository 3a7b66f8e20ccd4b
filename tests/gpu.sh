#!/usr/bin/env bash
# Implements `./run gpu [--out DIR] [STAGE...]`. Each stage has a deadline and writes its log as it
# runs, so an interrupted run keeps its results. Nothing is installed.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$PWD/build-gpu
out=$build/results
if [[ ${1-} == --out ]]; then
  out=${2:?--out needs a folder}
  shift 2
fi
known=(build kernels python sanitizer codecs training)
(($#)) || set -- "${known[@]}"
wanted=" $* "
for name; do
  [[ " ${known[*]} " == *" $name "* ]] || { echo "No stage $name: there are ${known[*]}" >&2; exit 2; }
done

# stage NAME SECONDS COMMAND...
failed=0
stage() {
  [[ $wanted == *" $1 "* ]] || return 0
  local began=$SECONDS status=0 verdict
  timeout --kill-after 5 "${@:2}" 2>&1 | tee -a "$out/$1.log" || status=$?
  case $status in
    0) verdict=passed ;;
    124 | 137) verdict="ran out of time" ;;
    *) verdict=failed ;;
  esac
  ((status == 0)) || failed=1
  echo "$1: $verdict after $((SECONDS - began)) s" >>"$out/summary.txt"
}

python=$(command -v python3)
mkdir -p "$out"
for name; do : >"$out/$name.log"; done
{
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
  "$python" -c 'import nanobind, pytest, pytest_timeout, rich, torch, xdist
print(f"PyTorch {torch.__version__}, NCCL", ".".join(map(str, torch.cuda.nccl.version())))'
  nvcc --version | grep release
} >"$out/summary.txt"
trap 'cat "$out/summary.txt"' EXIT

stage build 60 cmake -S . -B "$build" -G Ninja -DCMAKE_PREFIX_PATH="$PWD/.deps/usr" \
  -DPython_EXECUTABLE="$python" -DTHINWIRE_{PYTHON,TESTS}=ON -DTHINWIRE_MPI=OFF
stage build 1200 cmake --build "$build" --target _core thinwire_tests
((failed == 0)) || exit 1
rm -rf "$build/site"
mkdir "$build/site"
cp -r python/thinwire "$build/site"
cp "$build"/python/_core*.so "$build/site/thinwire"

export PYTHONPATH=$build/site PYTHONUNBUFFERED=1 THINWIRE_REQUIRE_GPU=1 THINWIRE_TEST_DEVICE=cuda
cpp_tests=("$build/tests/cpp/thinwire_tests" --gtest_brief=1)
stage kernels 120 "${cpp_tests[@]}" --gtest_filter='*/gpu_*'
stage python 240 "$python" -m pytest -q -n 4 tests/python/test_{cuda*,differential,zeros}.py -k 'not emulated'
for tool in memcheck racecheck; do
  stage sanitizer 90 compute-sanitizer --tool $tool --error-exitcode 1 "${cpp_tests[@]}" \
    --gtest_filter='Device/Kernels.*/gpu_*:Device/Feedback.*/gpu_*:Device/Tensors.*/gpu_*'
done
stage codecs 120 "$python" bench/gpu.py
stage training 240 "$python" bench/gpu_training.py
exit $failed
