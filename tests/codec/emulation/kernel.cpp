#include "ops/codec/cuda/launch.cu"  // NOLINT(bugprone-suspicious-include)
