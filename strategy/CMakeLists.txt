add_library(cgx_rules STATIC rules.cpp)
target_link_libraries(cgx_rules PUBLIC cgx_backend_core)

target_sources(cgx PRIVATE strategy.cpp)
target_link_libraries(cgx PRIVATE cgx_rules)
