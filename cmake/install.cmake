# Installs the library, its header, a CMake package and a pkg-config file. All can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_target_property(library_type secagg TYPE)
get_filename_component(gmp_folder "${GMP_LIBRARY}" DIRECTORY)
set(libraries "-L${gmp_folder} -lgmp -lm -pthread")
if(WIN32)
  string(APPEND libraries " -lbcrypt")
endif()
if(library_type STREQUAL "STATIC_LIBRARY")
  set(public_libraries "${libraries}") # so that linking works without `pkg-config --static`
else()
  set(private_libraries "${libraries}")
  set(requires_scope .private)
endif()
file(RELATIVE_PATH include_from_lib
  "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/secagg.pc.in secagg.pc @ONLY)
configure_file(cmake/secagg-config.cmake.in secagg-config.cmake @ONLY)
write_basic_package_version_file(secagg-config-version.cmake COMPATIBILITY SameMajorVersion)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/secagg")
install(TARGETS secagg EXPORT secagg-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT secagg-targets NAMESPACE secagg:: DESTINATION "${package_folder}")
install(FILES
  cmake/secagg-gmp.cmake
  "${PROJECT_BINARY_DIR}/secagg-config.cmake"
  "${PROJECT_BINARY_DIR}/secagg-config-version.cmake"
  DESTINATION "${package_folder}")
install(FILES "${PROJECT_BINARY_DIR}/secagg.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
