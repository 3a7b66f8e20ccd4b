find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOSTRIP ${bindings})
thinwire_warnings(_core)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE thinwire::thinwire)
if(THINWIRE_TESTS)
  target_sources(_core PRIVATE ${PROJECT_SOURCE_DIR}/tests/emulator/bindings.cpp)
  target_include_directories(_core PRIVATE bindings)
  target_compile_definitions(_core PRIVATE THINWIRE_EMULATOR)
  target_link_libraries(_core PRIVATE thinwire_emulator)
endif()
# Hides the statically linked Asio symbols, so they cannot clash with another copy in the process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION thinwire COMPONENT python)
