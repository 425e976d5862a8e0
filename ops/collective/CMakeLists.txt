add_library(cgx_collective STATIC host_device.cpp layout.cpp pipeline.cpp segmenter.cpp slot.cpp topology.cpp)
target_link_libraries(cgx_collective PUBLIC cgx_codec)
