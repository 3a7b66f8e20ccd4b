# Runs the codec tests for aarch64 under qemu. Debian's arm64 libraries are unpacked, not installed.
system_packages cmake ninja-build ccache g++-aarch64-linux-gnu qemu-user
arm=$root/build-arm
if [[ ! -d $arm/root ]]; then
  mkdir -p "$arm/lists/partial"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$arm"
    -o Dir::State::Lists="$arm/lists" -o Dir::State::Status=/dev/null)
  "${apt[@]}" update
  (cd "$arm" && "${apt[@]}" download "${cpp_packages[@]}" '?name("^lib(hwy1|ssl3)(t64)?$")')
  for package in "$arm"/*.deb; do dpkg -x "$package" "$arm/root"; done
fi
cmake -S "$root" -B "$arm" -G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_FIND_ROOT_PATH="$arm/root" -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY,PACKAGE}=ONLY \
  -DCMAKE_CXX_FLAGS="-isystem $arm/root/usr/include/aarch64-linux-gnu" \
  -DTHINWIRE_TESTS=ON -DTHINWIRE_{MPI,CUDA}=OFF
cmake --build "$arm" --parallel "$(nproc)" --target thinwire_codec_tests
qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$arm/root/usr/lib/aarch64-linux-gnu" \
  "$arm/tests/cpp/thinwire_codec_tests" --gtest_brief=1
