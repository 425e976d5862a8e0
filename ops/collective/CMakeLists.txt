add_library(cgx_collective STATIC
  all_gather.cpp host_device.cpp pipeline.cpp plan.cpp reduce_scatter.cpp segmenter.cpp slot.cpp topology.cpp)
target_link_libraries(cgx_collective PUBLIC cgx_codec)
set_target_properties(cgx_collective PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
