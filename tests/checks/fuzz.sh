# Runs each parser under libFuzzer. Save an input that breaks one in tests/fuzz/findings/TARGET.
build dev ON
"$python" -m pip install --quiet atheris
build_sanitized address
fuzzer=$root/build-address/tests/fuzz/thinwire_fuzz
work=$root/build-address/fuzz

fuzz() {
  local command=(setarch -R "$fuzzer" "--target=$1")
  [[ $1 != tensor_files ]] || command=("$python" "$root/tests/fuzz/tensor_files.py")
  mkdir -p "$work/$1"
  if "${command[@]}" "$work/$1" -max_total_time="${THINWIRE_FUZZ_SECONDS:-300}" -timeout=30 \
    -len_control=10 -malloc_limit_mb=256 -artifact_prefix="$work/$1-" 2>"$work/$1.log"; then
    echo "$1: $(tail -n 1 "$work/$1.log")"
  else
    echo "$1 has failed: see $work/$1.log" >&2
    return 1
  fi
}
export -f fuzz
export fuzzer work python root
printf '%s\n' ${THINWIRE_FUZZ_TARGETS:-$(setarch -R "$fuzzer") tensor_files} |
  xargs -n 1 -P "$(nproc)" bash -c 'fuzz "$0"'
