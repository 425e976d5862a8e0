add_library(cgx_codec STATIC combine.cpp kernels.cpp message.cpp scalar.cpp settings.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(cgx_codec PRIVATE vector/avx2.cpp vector/avx512.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(cgx_codec PRIVATE vector/neon.cpp)
endif()
# A contracted multiply-add rounds differently, and replicas on mixed hardware would drift apart.
set(CGX_EXACT_MATH -ffp-contract=off -fno-fast-math -fno-math-errno CACHE INTERNAL "")
target_compile_options(cgx_codec PRIVATE ${CGX_EXACT_MATH})
if(CGX_SANITIZE)
  target_compile_definitions(cgx_codec PRIVATE CGX_SANITIZED)
endif()

target_link_libraries(cgx PRIVATE cgx_codec)
