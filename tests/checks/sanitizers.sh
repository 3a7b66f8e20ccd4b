# Runs the C++ tests under the address and undefined-behaviour sanitizers, then the thread
# sanitizer.
# One test requests more memory than exists.
export {ASAN,TSAN}_OPTIONS=allocator_may_return_null=1
for kind in address thread; do
  build_sanitized $kind
  # Older compilers' sanitizers fail with the wider address randomisation of newer kernels.
  setarch -R ctest --test-dir "$root/build-$kind" --output-on-failure --no-tests=error \
    --parallel "$(nproc)" --progress
done
