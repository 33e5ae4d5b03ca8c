cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(driftline VERSION ${version} LANGUAGES CXX)

option(DRIFTLINE_TESTS "Build the unit tests" OFF)
option(DRIFTLINE_FUZZ "Build the fuzz targets; needs Clang" OFF)
option(DRIFTLINE_UNITY "Compile the files of each folder together" ON)
option(DRIFTLINE_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

include(cmake/dependencies.cmake)
include(cmake/recipes.cmake)
include(cmake/page.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
set(cli_sources ${sources})
list(FILTER cli_sources INCLUDE REGEX "/src/cli/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/src/cli/[^/]*$")

add_library(driftline_core STATIC ${sources})
target_include_directories(driftline_core PUBLIC include src PRIVATE ${PROJECT_BINARY_DIR}/generated)
# Makes a file's text a constant in the binary.
function(embed path header name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  file(CONFIGURE OUTPUT generated/${header} @ONLY CONTENT
       "inline constexpr const char* @name@ = R\"text(@text@)text\";\n")
endfunction()
embed(workers/llama_cpp.cpp llama_worker_source.h kLlamaWorkerSource)  # built for the user's llama.cpp
embed(workers/reproduce.py reproducer_script.h kReproducerScript)  # goes into each reproducer
embed(data/sentences.txt stock_sentences.h kStockSentences)  # prompts, when the user gives none
target_compile_definitions(driftline_core PUBLIC DRIFTLINE_VERSION="${PROJECT_VERSION}")
target_compile_options(driftline_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers
                       $<$<BOOL:${DRIFTLINE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  target_compile_options(driftline_core PUBLIC -Wno-restrict)  # fires inside std::string's +
endif()
target_link_libraries(driftline_core PUBLIC driftline_dependencies)
target_precompile_headers(driftline_core PRIVATE
  <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <optional> <set> <span>
  <string> <unordered_map> <vector> <fmt/format.h>)

add_executable(driftline ${cli_sources})
target_link_libraries(driftline PRIVATE driftline_core)
if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
  target_precompile_headers(driftline REUSE_FROM driftline_core)
endif()
# Files of a folder are compiled together, since most of each one's time goes to the same headers.
# Their private names must therefore differ.
if(DRIFTLINE_UNITY)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # GCC raises these falsely on a file that is included
    target_compile_options(driftline_core PUBLIC
      -Wno-subobject-linkage -Wno-maybe-uninitialized -Wno-free-nonheap-object)
  endif()
  set_target_properties(driftline_core driftline PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources cli_sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    math(EXPR files_in_${folder} "${files_in_${folder}} + 1")
    math(EXPR batch "${files_in_${folder}} / 18")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}${batch})
  endforeach()
endif()
# Parsing arguments takes no time to run, and three times as long to compile when optimised.
set_source_files_properties(src/cli/main.cpp src/support/toml.cpp PROPERTIES
  COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

# Loops for the compiler to vectorise. Without fused operations, every processor gives the same bits.
set_source_files_properties(src/convert/quantize.cpp src/convert/rounding.cpp
  src/convert/covariance.cpp src/graph/stored_weights.cpp src/judge/profile.cpp
  src/judge/weights.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-ffp-contract=off" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(src/convert/linear.cpp src/convert/linear_avx2.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem;${EIGEN_INCLUDE_DIR}" SKIP_PRECOMPILE_HEADERS ON)

# Only these files may use the wider instructions; their callers ask the processor first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE src/convert/linear_avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma)
  set_source_files_properties(src/tensor/drift_avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c" SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties(src/tensor/drift_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512dq;-mfma;-mf16c" SKIP_PRECOMPILE_HEADERS ON)
endif()

if(SKBUILD)
  install(TARGETS driftline DESTINATION driftline/bin)
  install(TARGETS driftline DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  include(cmake/install.cmake)
endif()

if(DRIFTLINE_TESTS)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/unit/*.cpp)
  add_library(unit_tests OBJECT ${test_sources})
  target_link_libraries(unit_tests PUBLIC driftline_core doctest::doctest)
  target_compile_definitions(unit_tests PRIVATE
    DRIFTLINE_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  target_compile_options(unit_tests PRIVATE -O0)
  target_precompile_headers(unit_tests PRIVATE
    <algorithm> <filesystem> <functional> <map> <random> <string> <vector> <doctest/doctest.h>)
  set_source_files_properties(tests/unit/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  add_executable(driftline_tests)
  target_link_libraries(driftline_tests PRIVATE unit_tests)
  # The same tests, with the code that reads files and raw memory built again under ASan and UBSan.
  # The asan preset instruments everything, and takes five times as long. clang-tidy needs neither.
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    set(raw ${sources})
    list(FILTER raw INCLUDE REGEX "/src/(support|tensor|trace|formats|graph|judge)/")
    add_executable(driftline_sanitized EXCLUDE_FROM_ALL ${raw})
    set_target_properties(driftline_sanitized PROPERTIES
      UNITY_BUILD ${DRIFTLINE_UNITY} UNITY_BUILD_MODE GROUP)
    target_compile_options(driftline_sanitized PRIVATE
      -O0 -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(driftline_sanitized PRIVATE -fsanitize=address,undefined)
    target_link_libraries(driftline_sanitized PRIVATE unit_tests)
  endif()
  # A plugin provider and custom operators with faults, which the Python tests load.
  file(GLOB plugin_sources CONFIGURE_DEPENDS tests/plugin/*.cpp)
  add_library(toy_plugin MODULE ${plugin_sources})
  target_include_directories(toy_plugin SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  add_library(driftline_example OBJECT EXCLUDE_FROM_ALL examples/check_port/main.cpp)  # for clang-tidy
  target_link_libraries(driftline_example PRIVATE driftline_core)
  enable_testing()
  add_test(NAME unit COMMAND driftline_tests)
endif()

# Only the parsers are built again with instrumentation. Without libFuzzer the file is compiled for
# clang-tidy's sake alone.
if(DRIFTLINE_FUZZ)
  set(parsers ${sources})
  set(graph_readers "edit|gguf|gguf_parts|inline|model|operators|read|wire|write")
  list(FILTER parsers INCLUDE REGEX
       "/src/((support|tensor|trace|formats)/.*|pass/edge_llm|backends/http/reply|graph/(${graph_readers})).cpp$")
  add_executable(driftline_fuzz tests/fuzz/fuzz.cpp ${parsers})
  set_target_properties(driftline_fuzz PROPERTIES
    UNITY_BUILD ${DRIFTLINE_UNITY} UNITY_BUILD_MODE GROUP)
  target_include_directories(driftline_fuzz PRIVATE include src)
  target_compile_options(driftline_fuzz PRIVATE
    -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_link_options(driftline_fuzz PRIVATE -fsanitize=fuzzer,address,undefined)
  target_link_libraries(driftline_fuzz PRIVATE driftline_dependencies)
elseif(DRIFTLINE_TESTS)
  add_library(driftline_fuzz OBJECT EXCLUDE_FROM_ALL tests/fuzz/fuzz.cpp)
  target_link_libraries(driftline_fuzz PRIVATE driftline_core)
endif()
