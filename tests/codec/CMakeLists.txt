if(CGX_TESTS)
  add_library(cgx_codec_cases STATIC EXCLUDE_FROM_ALL cases.cpp)
  target_link_libraries(cgx_codec_cases PUBLIC cgx_codec)
endif()

cgx_add_test(codec_test SOURCES vector_test.cpp LIBRARIES cgx_codec_cases)
