add_library(thinwire_emulator STATIC device.cpp threads.cpp)
thinwire_warnings(thinwire_emulator)
# Kernels read bytes as words, as a GPU lets them.
target_compile_options(thinwire_emulator PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
target_include_directories(thinwire_emulator PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(thinwire_emulator PUBLIC thinwire::thinwire)
if(THINWIRE_SANITIZE MATCHES thread)
  # Its coroutines never return, which overflows that sanitizer's own copy of the stack.
  set_source_files_properties(threads.cpp device.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)
endif()
