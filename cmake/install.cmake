# Installs the library, its headers and its CMake package files.
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/thinwire)
install(TARGETS thinwire EXPORT thinwire-targets)
install(DIRECTORY include/thinwire TYPE INCLUDE)
install(EXPORT thinwire-targets NAMESPACE thinwire:: DESTINATION ${config_dir})
write_basic_package_version_file(thinwire-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(cmake/thinwire-config.cmake.in thinwire-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/thinwire-config.cmake
              ${PROJECT_BINARY_DIR}/thinwire-config-version.cmake
        DESTINATION ${config_dir})
