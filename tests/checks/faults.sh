# Runs the fault simulation with more seeds (sizes, values and delays) than the one in ./run test.
build dev ON
THINWIRE_FAULT_SEEDS=${THINWIRE_FAULT_SEEDS:-4} \
  "$build_dir/tests/cpp/thinwire_tests" --gtest_brief=1 --gtest_filter='Faults/*'
