add_library(cgx_control STATIC
  agreement.cpp bulletin.cpp call_order.cpp directory.cpp gossip.cpp handshake.cpp interrupts.cpp liveness.cpp
  membership.cpp mesh.cpp monitor.cpp process.cpp transfers.cpp tree.cpp wait_for_graph.cpp)
target_link_libraries(cgx_control PUBLIC cgx_base)
target_compile_options(cgx_control PRIVATE -O1) # its time goes to system calls
set_target_properties(cgx_control PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
