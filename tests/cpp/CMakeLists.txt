include(GoogleTest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(thinwire_tests ${tests})
thinwire_warnings(thinwire_tests)
# The tests take longer to optimise than to run.
target_compile_options(thinwire_tests PRIVATE -O0 -ffp-contract=off)
target_include_directories(thinwire_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(thinwire_tests PRIVATE thinwire_emulator GTest::gmock GTest::gtest_main)
gtest_discover_tests(thinwire_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
