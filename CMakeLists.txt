cmake_minimum_required(VERSION 3.22)

file(STRINGS pg_trickle.control version_line REGEX "^default_version")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pg_trickle.control)

set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Debug, Release or RelWithDebInfo")
project(pg_trickle VERSION ${version} LANGUAGES CXX)

option(PG_TRICKLE_TESTS "Build the tests" OFF)
option(PG_TRICKLE_WERROR "Treat warnings as errors" OFF)
find_program(PG_CONFIG pg_config REQUIRED DOC "pg_config of the server to build for")

foreach(directory bindir includedir includedir-server pkglibdir sharedir)
  execute_process(COMMAND ${PG_CONFIG} --${directory} OUTPUT_VARIABLE pg_${directory}
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()
# Tells scripts/with-cluster.sh which server this build is for.
file(CREATE_LINK ${pg_bindir}/pg_config ${CMAKE_BINARY_DIR}/pg_config SYMBOLIC)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of the compile time goes to templates that every file would instantiate again.
set(CMAKE_UNITY_BUILD ON)
# Line tables are enough for backtraces and profiles, and compile much faster than full debug information.
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -g1 -DNDEBUG")
# The server's headers assume the two -f options.
add_compile_options(-fno-strict-aliasing -fwrapv -Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${PG_TRICKLE_WERROR}>:-Werror>)

find_package(fmt REQUIRED)

# The server-free code. It is not given the server's headers, so including one fails the build.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/delta/*.cpp src/policy/*.cpp src/scheduler/courtesy.cpp)
add_library(pg_trickle_core STATIC ${core_sources})
target_include_directories(pg_trickle_core PUBLIC include)
target_link_libraries(pg_trickle_core PUBLIC fmt::fmt $<$<PLATFORM_ID:Linux>:rt>)

file(GLOB_RECURSE module_sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM module_sources ${core_sources})
add_library(pg_trickle MODULE ${module_sources})
set_target_properties(pg_trickle PROPERTIES PREFIX "")
target_include_directories(pg_trickle SYSTEM PRIVATE ${pg_includedir-server} ${pg_includedir})
# Servers built on an old glibc, such as conda-forge's, ask for a header that it has since merged away.
file(CONFIGURE OUTPUT fallback/xlocale.h CONTENT "#include <locale.h>\n")
target_compile_options(pg_trickle PRIVATE -idirafter${CMAKE_BINARY_DIR}/fallback)
target_precompile_headers(pg_trickle PRIVATE include/pg_trickle/pg/server.hpp)
target_link_libraries(pg_trickle PRIVATE pg_trickle_core)

file(GLOB sql_parts CONFIGURE_DEPENDS sql/*.sql)
set(install_script ${CMAKE_BINARY_DIR}/pg_trickle--${PROJECT_VERSION}.sql)
add_custom_command(OUTPUT ${install_script} DEPENDS ${sql_parts}
                   COMMAND cat ${sql_parts} > ${install_script})
add_custom_target(install_script DEPENDS ${install_script})
add_dependencies(pg_trickle install_script)

install(TARGETS pg_trickle LIBRARY DESTINATION ${pg_pkglibdir})
file(GLOB update_scripts CONFIGURE_DEPENDS sql/updates/*.sql)
install(FILES pg_trickle.control ${install_script} ${update_scripts} DESTINATION ${pg_sharedir}/extension)
install(FILES LICENSE monitoring/alerts.yml monitoring/dashboard.json monitoring/queries.yml
        DESTINATION ${pg_sharedir}/pg_trickle)
include(cmake/packaging.cmake)

if(PG_TRICKLE_TESTS)
  add_subdirectory(test)
endif()
