add_library(cgx_control STATIC
  call_order.cpp card.cpp deadlocks.cpp interrupts.cpp agreement.cpp liveness.cpp mesh.cpp monitor.cpp note.cpp
  process.cpp handshake.cpp membership.cpp socket.cpp transfers.cpp)
target_link_libraries(cgx_control PUBLIC cgx_base)
set_target_properties(cgx_control PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
