include(GoogleTest)

add_library(thinwire_test_support STATIC scenarios.cpp)
thinwire_warnings(thinwire_test_support)
thinwire_asio(thinwire_test_support PUBLIC)
# The tests take longer to optimise than to run.
target_compile_options(thinwire_test_support PUBLIC -O0 -ffp-contract=off)
target_include_directories(thinwire_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(thinwire_test_support PUBLIC thinwire::thinwire GTest::gmock)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(thinwire_tests ${tests})
thinwire_warnings(thinwire_tests)
thinwire_coroutines(tcp_test.cpp wire_format_test.cpp)
set_source_files_properties(fuzz_test.cpp PROPERTIES
  COMPILE_DEFINITIONS THINWIRE_FINDINGS="${PROJECT_SOURCE_DIR}/tests/fuzz/findings")
target_link_libraries(thinwire_tests PRIVATE thinwire_emulator thinwire_fuzz_targets GTest::gtest_main)
set(seconds 300)
if(THINWIRE_SANITIZE)
  set(seconds 1200)
  set_source_files_properties(limits_test.cpp PROPERTIES COMPILE_DEFINITIONS THINWIRE_SANITIZED)
endif()
gtest_discover_tests(thinwire_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT ${seconds})

if(NOT CMAKE_CROSSCOMPILING)
  return()
endif()
# Few enough to run under an emulated processor.
add_executable(thinwire_codec_tests EXCLUDE_FROM_ALL
               format_test.cpp low_rank_test.cpp policy_test.cpp tensor_test.cpp)
target_compile_options(thinwire_codec_tests PRIVATE -O0 -ffp-contract=off)
target_include_directories(thinwire_codec_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(thinwire_codec_tests PRIVATE thinwire::thinwire GTest::gmock GTest::gtest_main)
