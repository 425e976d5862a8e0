add_library(cgx_codec STATIC combine.cpp message.cpp scalar.cpp scales.cpp settings.cpp sketch.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(cgx_codec PRIVATE vector/avx2.cpp vector/avx512.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(cgx_codec PRIVATE vector/neon.cpp)
endif()
# The vector kernels stay apart, as each file is compiled for its own instructions.
set_target_properties(cgx_codec PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(vector/avx2.cpp vector/avx512.cpp vector/neon.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A contracted multiply-add rounds differently, and replicas on mixed hardware would drift apart.
set(CGX_EXACT_MATH -ffp-contract=off -fno-fast-math -fno-math-errno CACHE INTERNAL "")
target_compile_options(cgx_codec PRIVATE ${CGX_EXACT_MATH})
if(CGX_SANITIZE)
  target_compile_definitions(cgx_codec PRIVATE CGX_SANITIZED)
endif()
if(CGX_FUZZERS) # with coverage on top of the sanitizers, optimising these takes longer than all the fuzzing
  set_source_files_properties(vector/avx2.cpp vector/avx512.cpp vector/neon.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()

target_sources(cgx PRIVATE ops.cpp)

if(TARGET cgx_cuda)
  target_sources(cgx_cuda PRIVATE cuda/current_stream.cpp cuda/driver.cu)
  set(options --expt-relaxed-constexpr -fmad=false -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  target_compile_options(cgx_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endif()
