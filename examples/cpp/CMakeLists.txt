cmake_minimum_required(VERSION 3.24)
project(thinwire_example CXX)

if(NOT TARGET thinwire::thinwire)
  find_package(thinwire REQUIRED)
endif()

foreach(example all_reduce sharded)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE thinwire::thinwire)
endforeach()
