# The C++ tests under the address and undefined-behaviour sanitizers, and then the thread sanitizer.
export {ASAN,TSAN}_OPTIONS=allocator_may_return_null=1 # A test asks for more than there is.
for kind in address thread; do
  build_sanitized $kind
  # The sanitizers of older compilers cannot cope with the wider randomisation of newer kernels.
  setarch -R ctest --test-dir "$root/build-$kind" --output-on-failure --no-tests=error \
    --parallel "$(nproc)" --progress
done
