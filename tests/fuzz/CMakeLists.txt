# Every build has the targets, so that the tests can replay their seeds and findings.
add_library(thinwire_fuzz_targets STATIC tensors.cpp stored.cpp wire.cpp entry.cpp)
target_include_directories(thinwire_fuzz_targets PUBLIC .)
target_link_libraries(thinwire_fuzz_targets PUBLIC thinwire_test_support)
thinwire_warnings(thinwire_fuzz_targets)
thinwire_coroutines(wire.cpp)

if(THINWIRE_SANITIZE MATCHES fuzzer)
  # The linker may keep these files' copies of templates, which at -O0 would slow the library too.
  set_property(SOURCE tensors.cpp stored.cpp wire.cpp entry.cpp APPEND PROPERTY COMPILE_OPTIONS -O1)
  add_executable(thinwire_fuzz entry.cpp)
  target_link_libraries(thinwire_fuzz PRIVATE thinwire_fuzz_targets)
  target_link_options(thinwire_fuzz PRIVATE -fsanitize=fuzzer)
endif()
