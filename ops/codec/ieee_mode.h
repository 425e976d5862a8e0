#pragma once

#include <cfenv>

namespace cgx::codec {

// While it lives, this thread rounds to nearest and keeps subnormals, whatever the caller has chosen (with
// torch.set_flush_denormal, say). Ranks that differed in that would decode the same bytes to different
// values.
class IeeeMode {
 public:
  IeeeMode() {
    fegetmode(&saved_);
    fesetmode(FE_DFL_MODE);
  }
  ~IeeeMode() { fesetmode(&saved_); }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
  femode_t saved_{};
};

}  // namespace cgx::codec
