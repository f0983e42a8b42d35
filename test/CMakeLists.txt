find_package(GTest REQUIRED)
find_package(PostgreSQL REQUIRED)

set(PG_TRICKLE_SERVER_TESTS "*" CACHE STRING "Patterns of the files in test/server to build")

# Only clang can link these, with -fsanitize=fuzzer; see `make fuzz`.
foreach(parser schedule record)
  add_executable(fuzz_${parser} EXCLUDE_FROM_ALL fuzz/${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE pg_trickle_core -fsanitize=fuzzer)
endforeach()

# Tests spend their time waiting for the server, so they are compiled for speed of compiling.
add_compile_options(-O0 -g0)
# One precompiled header serves a library and programs, which must then agree on this.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE pg_trickle_core GTest::gmock_main)
target_compile_definitions(unit_tests PRIVATE PG_TRICKLE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_precompile_headers(unit_tests PRIVATE <gmock/gmock.h> <fmt/format.h>)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC PG_TRICKLE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC PostgreSQL::PostgreSQL fmt::fmt GTest::gmock_main)
target_precompile_headers(test_support PRIVATE <gmock/gmock.h> <fmt/format.h> <fmt/ranges.h> <chrono>
                          <filesystem> <functional>)

list(TRANSFORM PG_TRICKLE_SERVER_TESTS REPLACE "(.+)" "server/\\1.cpp" OUTPUT_VARIABLE server_patterns)
file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS ${server_patterns})
add_executable(server_tests ${server_sources})
target_link_libraries(server_tests PRIVATE test_support)
target_precompile_headers(server_tests REUSE_FROM test_support)
