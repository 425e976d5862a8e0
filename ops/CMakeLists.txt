add_subdirectory(codec)
add_subdirectory(transport)
add_subdirectory(collective)
add_subdirectory(control)
add_subdirectory(group)

cgx_add_torch_sources(cgx_adapters
  library.cpp c10d/arguments.cpp c10d/backend.cpp c10d/bindings.cpp c10d/new_group.cpp
  compat/torch_cgx_hook.cpp compat/torch_cgx_mode.cpp)
