add_library(cgx_codec STATIC combine.cpp scalar.cpp settings.cpp)
# A contracted multiply-add rounds differently, and replicas on mixed hardware would drift apart.
target_compile_options(cgx_codec PRIVATE -ffp-contract=off -fno-fast-math -fno-math-errno)

target_link_libraries(cgx PRIVATE cgx_codec)
