#pragma once

// Moves codes between the lanes of vectors and the stream of bits. The width is data, not a template
// argument, so that one copy of each kernel serves all eight.

namespace cgx::codec {
namespace {

// Eight codes start on a byte at any width. Narrower vectors take their turns within such a group.
inline constexpr int kGroupCodes = std::max(kLanes, 8);
inline constexpr int kGroupVectors = kGroupCodes / kLanes;

struct CodeLayout {
  std::uint32_t windows[kGroupCodes];  // the indices of the two bytes that hold each code of a group
  std::uint32_t shifts[kGroupCodes];   // where it starts in them
  std::uint8_t compaction[16];         // joins the whole bytes of codes in a part, once its gaps are closed
};

inline constexpr auto kLayouts = [] {
  std::array<CodeLayout, 8> layouts{};
  for (int bits = 1; bits <= 8; ++bits) {
    CodeLayout& layout = layouts[bits - 1];
    for (int code = 0; code < kGroupCodes; ++code) {
      const int byte = code * bits / 8;
      layout.windows[code] = byte | ((byte + 1) % 16) << 8;
      layout.shifts[code] = code * bits % 8;
    }
    const int codes = 8 >> std::countr_zero(static_cast<unsigned>(bits));  // the fewest that fill whole bytes
    const int bytes = codes * bits / 8;
    for (int byte = 0; byte < 2 * bits; ++byte) layout.compaction[byte] = byte / bytes * codes + byte % bytes;
  }
  return layouts;
}();

class CodeReader {
 public:
  explicit CodeReader(int bits) : group_bytes_(bits * kGroupCodes / 8) {
    for (int turn = 0; turn < kGroupVectors; ++turn) {
      windows_[turn] = load<Words>(kLayouts[bits - 1].windows + turn * kLanes);
      shifts_[turn] = load<Words>(kLayouts[bits - 1].shifts + turn * kLanes);
    }
  }

  // Each lane has its code in the low bits, and anything above.
  Words read(const std::byte* codes, unsigned vector) const {
    const Words bytes = load_in_every_part(codes + vector / kGroupVectors * group_bytes_);
    return shuffle_bytes(bytes, windows_[vector % kGroupVectors]) >> shifts_[vector % kGroupVectors];
  }

 private:
  Words windows_[kGroupVectors];
  Words shifts_[kGroupVectors];
  std::size_t group_bytes_;
};

class CodeWriter {
 public:
  static constexpr int kBatchVectors = 4;
  static constexpr int kBatchCodes = kBatchVectors * kLanes;

  explicit CodeWriter(int bits)
      : compaction_(load_in_every_part(kLayouts[bits - 1].compaction)), bits_(bits) {}

  // Takes batches as `narrow` leaves them, and returns the place of the next.
  [[gnu::always_inline]] std::byte* write(std::span<const Words> batches, std::byte* to) const {
    if (bits_ == 8) return write_joined<0>(batches, to);
    if (bits_ == 4) return write_joined<1>(batches, to);
    return bits_ % 2 == 0 ? write_joined<2>(batches, to) : write_joined<3>(batches, to);
  }

 private:
  using Longs = std::uint64_t __attribute__((vector_size(sizeof(Words))));

  // Joins neighbours until they fill whole bytes.
  template <int Joins>
  [[gnu::always_inline]] std::byte* write_joined(std::span<const Words> batches, std::byte* to) const {
    for (const Words batch : batches) {
      Words codes = untangle(batch);
      if constexpr (Joins > 0) codes = join_pairs(codes, bits_);
      if constexpr (Joins > 1) codes = close_gaps<Words>(codes);
      if constexpr (Joins > 2) codes = close_gaps<Longs>(codes);
      store_parts(shuffle_bytes(codes, compaction_), bits_, to);
      to += kBatchCodes / 8 * bits_;
    }
    return to;
  }

  // Moves the codes in the upper half of each element down against those in its lower half.
  template <typename Elements>
  Words close_gaps(Words codes) const {
    using Element = std::remove_cvref_t<decltype(Elements{}[0])>;
    constexpr int kHalfCodes = sizeof(Element) / 2;
    const auto lower = static_cast<Element>((Element{1} << (kHalfCodes * bits_)) - 1);
    const auto elements = as<Elements>(codes);
    const Elements moved = elements >> (kHalfCodes * (8 - bits_));
    return as<Words>(moved ^ ((moved ^ elements) & lower));
  }

  Words compaction_;
  int bits_;
};

}  // namespace
}  // namespace cgx::codec
