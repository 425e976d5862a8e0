#include "ops/codec/cuda/combine.cu"  // NOLINT(bugprone-suspicious-include)
