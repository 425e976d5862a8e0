if(CGX_TESTS)
  add_library(cgx_codec_cases STATIC EXCLUDE_FROM_ALL cases.cpp)
  target_link_libraries(cgx_codec_cases PUBLIC cgx_codec)

  # The CUDA kernels for the host. It needs no CUDA toolkit.
  add_library(cgx_emulated_cuda STATIC EXCLUDE_FROM_ALL emulation/kernel.cpp emulation/runtime.cpp)
  target_include_directories(cgx_emulated_cuda PUBLIC emulation)
  target_compile_options(cgx_emulated_cuda PRIVATE ${CGX_EXACT_MATH} -fno-strict-aliasing -O1)
endif()

cgx_add_test(codec_test SOURCES sketch_test.cpp vector_test.cpp LIBRARIES cgx_codec_cases)
cgx_add_test(cuda_emulation_test
  SOURCES cuda_emulation_test.cpp
  LIBRARIES cgx_codec_cases cgx_emulated_cuda ${CMAKE_DL_LIBS})
cgx_add_fuzzer(decoder_fuzzer SOURCES decoder_fuzzer.cpp LIBRARIES cgx_codec)
