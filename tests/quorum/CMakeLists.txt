cgx_add_test(quorum_test SOURCES election_test.cpp quorum_test.cpp LIBRARIES cgx_strategy_core THREADED)
