#include "tests/codec/cases.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ops/codec/kernels.h"

namespace cgx::codec::testing {
namespace {

using Bytes = std::vector<std::byte>;

constexpr std::array kDtypes = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16};
constexpr std::array kForms = {Form::kTensor, Form::kRaw, Form::kPacked};
constexpr std::int64_t kOrigin = 0xab'cdef'1000;  // offsets may pass 32 bits

class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t next() { return mix(seed_, drawn_++); }
  int below(int limit) { return static_cast<int>(next() % limit); }
  float uniform() { return static_cast<float>(below(1 << 24)) * 0x1p-23F - 1; }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

void fill_block(std::span<float> block, Dtype dtype, Random& random) {
  for (float& value : block) value = random.uniform() + random.uniform() + random.uniform();
  float& one = block[random.below(static_cast<int>(block.size()))];
  const auto scale = [&](float factor) {
    for (float& value : block) value *= factor;
  };
  switch (random.below(24)) {
    case 0:
      return scale(0);  // zeros of both signs
    case 1:
      return std::fill(block.begin(), block.end(), random.uniform());
    case 2:
      return scale(std::ldexp(1.0F, -random.below(150)));
    case 3:
      return scale(std::ldexp(1.0F, random.below(dtype == Dtype::kFloat16 ? 15 : 126)));
    case 4:
      return scale(largest_finite(dtype) / 3);
    case 5:
      one = std::array{NAN, INFINITY, -INFINITY}[random.below(3)];
      return;
    case 6:
      scale(0);
      one = 1;
      return;
    case 7:
    case 8:
    case 9:
      one = 100;
      return;
    default:
      return;
  }
}

// Places the pieces in each form, with gaps that leave plain values aligned to their dtype and no more.
std::vector<Piece> lay_out(const Case& test, Random& random) {
  std::vector<Piece> pieces = test.pieces;
  const auto size = static_cast<std::int64_t>(size_of(test.dtype));
  std::array<std::int64_t, 3> ends = {kOrigin, kOrigin, kOrigin};
  for (Piece& piece : pieces) {
    const bool gap = &piece != pieces.data() || random.below(4) == 0;
    piece.key = random.next();
    piece.first_block = static_cast<std::int64_t>(random.next() >> 24);
    piece.tensor_offset = ends[0] + (gap ? random.below(8) * size : 0);
    piece.raw_offset = ends[1];
    piece.packed_offset = ends[2] + (gap ? random.below(4) * 4 : 0);
    ends = {piece.tensor_offset + piece.numel * size, piece.raw_offset + piece.numel * size,
            piece.packed_offset +
                static_cast<std::int64_t>(packed_size(piece.settings, test.dtype, piece.numel))};
  }
  return pieces;
}

Bytes buffer_for(Form form, std::span<const Piece> pieces, Dtype dtype) {
  const Piece& last = pieces.back();
  const std::size_t end =
      form == Form::kPacked
          ? last.packed_offset + packed_size(last.settings, dtype, last.numel)
          : (form == Form::kRaw ? last.raw_offset : last.tensor_offset) + last.numel * size_of(dtype);
  return Bytes(end - kOrigin, std::byte{0x5a});
}

Bytes random_source(const Case& test, std::span<const Piece> pieces, Form form, std::uint64_t seed) {
  Random random(seed);
  Bytes source = buffer_for(form, pieces, test.dtype);
  if (form == Form::kPacked && test.garbage) {
    for (std::byte& byte : source) byte = static_cast<std::byte>(random.next());
    return source;
  }
  Bytes tensor = buffer_for(Form::kTensor, pieces, test.dtype);
  for (const Piece& piece : pieces) {
    std::vector<float> values(piece.numel);
    for (std::int64_t start = 0; start < piece.numel; start += piece.settings.block_size) {
      const std::int64_t count = std::min<std::int64_t>(piece.numel - start, piece.settings.block_size);
      fill_block(std::span(values).subspan(start, count), test.dtype, random);
    }
    kScalarKernels.write(values.data(), static_cast<int>(piece.numel), test.dtype,
                         tensor.data() + (piece.tensor_offset - kOrigin));
  }
  const Source plain = {Form::kTensor, tensor.data(), kOrigin};
  combine_with(kScalarKernels, pieces, test.dtype, {&plain, 1}, 1, {form, source.data(), kOrigin, seed});
  return source;
}

// Processors differ in which NaN an operation gives.
void unify_nans(std::byte* place, std::int64_t count, Dtype dtype) {
  std::vector<float> values(count);
  kScalarKernels.read(place, dtype, static_cast<int>(count), {values.data(), 1, false});
  for (const float value : values) {
    if (std::isnan(value)) std::memset(place, 0xff, size_of(dtype));
    place += size_of(dtype);
  }
}

Measure measure_with(const Kernels& kernels) {
  return [&kernels](std::span<const Matrix> matrices, Dtype dtype) {
    for (const Matrix& matrix : matrices) measure_scales(kernels, matrix, dtype);
  };
}

// Returns the memory of the scales, which are any bytes at all, or else about one.
std::vector<Bytes> add_scales(std::span<Piece> pieces, int columns, Random& random) {
  std::vector<Bytes> memory;
  for (Piece& piece : pieces) {
    if (columns == 0 || piece.settings.exact()) continue;
    piece.first_block = random.below(piece.settings.block_size < 4096 ? 50 : 1);
    const std::int64_t rows = divide_up(piece.first_block * piece.settings.block_size + piece.numel, columns);
    Bytes& codes = memory.emplace_back(rows + columns);
    for (std::byte& code : codes)
      code = static_cast<std::byte>(random.below(200) == 0 ? random.below(2) * random.below(256)
                                                           : scales::kOne - 8 + random.below(16));
    piece.scales = {reinterpret_cast<std::uint8_t*>(codes.data()), rows, columns};
  }
  return memory;
}

std::string describe_case(const Case& test) {
  std::string text = "seed " + std::to_string(test.seed) + ", dtype " +
                     std::to_string(static_cast<int>(test.dtype)) + ", forms ";
  for (const Form form : test.sources) text += std::to_string(static_cast<int>(form));
  text += " to " + std::to_string(static_cast<int>(test.destination));
  text += ", " + std::to_string(test.columns) + " columns";
  for (const Piece& piece : test.pieces)
    text += "; " + std::to_string(piece.numel) + " at " + describe(piece.settings);
  return text;
}

// Adds the encoder, the decoder and the collective's fused step.
void add_uses(std::vector<Case>& cases, Dtype dtype, const std::vector<Piece>& pieces) {
  const auto add = [&](std::vector<Form> sources, Form destination, float divisor) {
    cases.push_back({dtype, pieces, std::move(sources), destination, 1, divisor, false, false, cases.size()});
  };
  add({Form::kTensor}, Form::kPacked, 1);
  add({Form::kPacked}, Form::kTensor, 1);
  add({Form::kPacked, Form::kTensor}, Form::kPacked, 2);
}

Piece random_piece(Random& random) {
  Settings settings;
  if (const int kind = random.below(5); kind < 2) {
    settings = {Codec::kHadamard, 1 + random.below(8), hadamard::kMinSize << random.below(6)};
  } else if (kind < 4) {
    settings = {Codec::kMinMax, 1 + random.below(8), 1 + random.below(2 << random.below(11))};
  }
  return {settings, random.below(std::min(40 * settings.block_size, 2 << random.below(12)))};
}

}  // namespace

std::vector<Case> every_width_and_dtype() {
  std::vector<Case> cases;
  for (const Dtype dtype : kDtypes) {
    for (int bits = 1; bits <= 8; ++bits) {
      add_uses(cases, dtype, {{{Codec::kHadamard, bits, 256}, 1280 + 29 * bits}});
      add_uses(cases, dtype, {{{Codec::kMinMax, bits, 512}, 1536 + 29 * bits}});
    }
    add_uses(cases, dtype, {{Settings{}, 2077}});
  }
  return cases;
}

std::vector<Case> every_block_size() {
  std::vector<Case> cases;
  const auto varied_dtype = [&] { return kDtypes[cases.size() / 3 % 3]; };
  for (int size = hadamard::kMinSize; size <= hadamard::kMaxSize; size *= 2) {
    for (const int bits : {3, 8}) {
      add_uses(cases, varied_dtype(), {{{Codec::kHadamard, bits, size}, 3 * kChunk + size + 1}});
      add_uses(cases, varied_dtype(),
               {{{Codec::kHadamard, bits, 1024}, size - 1}, {{Codec::kHadamard, bits, 1024}, size / 2 + 1}});
    }
  }
  for (const int size :
       {1, 2, 3, 7, 15, 16, 17, 31, 33, 48, 63, 65, 100, 1023, 1024, 1025, 2048, 2500, 1 << 30}) {
    const int bits = 1 + static_cast<int>(cases.size() / 3 % 8);
    add_uses(cases, varied_dtype(),
             {{{Codec::kMinMax, bits, size}, size < 1000 ? 37 * size + size / 2 : 5200}});
  }
  return cases;
}

std::vector<Case> every_use_of_scales() {
  std::vector<Case> cases;
  for (const Dtype dtype : kDtypes) {
    for (const int columns : {1, 3, 4, 36, 257, 768}) {
      const std::vector<Piece> pieces = {{{Codec::kHadamard, 4, 256}, 1300},
                                         {{Codec::kMinMax, 5, columns % 8 == 4 ? 1100 : 30}, 1200}};
      const std::size_t first = cases.size();
      add_uses(cases, dtype, pieces);
      // Within a host, values may travel unpacked.
      cases.push_back({dtype, pieces, {Form::kTensor}, Form::kRaw});
      for (Case& test : std::span(cases).subspan(first)) test.columns = columns;
    }
  }
  return cases;
}

std::vector<Case> random_cases(int count) {
  std::vector<Case> cases(count);
  Random random(1);
  for (Case& test : cases) {
    test.dtype = kDtypes[random.below(3)];
    test.pieces.resize(1 + random.below(3));
    for (Piece& piece : test.pieces) piece = random_piece(random);
    test.sources.resize(1 + random.below(3));
    for (Form& form : test.sources) form = kForms[random.below(3)];
    test.in_place = test.sources[0] != Form::kPacked && random.below(3) == 0;
    test.destination = test.in_place          ? test.sources[0]
                       : random.below(2) == 0 ? Form::kPacked
                                              : kForms[random.below(2)];
    test.weight = random.below(3) == 0 ? 0.25F : 1;
    test.divisor = std::array{1.0F, 1.0F, 3.0F, 4.0F, 0.75F}[random.below(5)];
    test.garbage = random.below(6) == 0;
    test.seed = random.next();
    test.columns = test.seed % 3 == 0 ? 1 + static_cast<int>(test.seed % 100) : 0;
  }
  return cases;
}

std::string compare_with_reference(const Case& test, const Combine& candidate) {
  Random random(test.seed);
  std::vector<Piece> pieces = lay_out(test, random);
  const std::vector<Bytes> scale_codes = add_scales(pieces, test.columns, random);
  std::vector<Bytes> buffers;
  std::vector<Source> sources;
  for (const Form form : test.sources) {
    const std::uint64_t seed = random.next();
    buffers.push_back(random_source(test, pieces, form, seed));
    sources.push_back({form, buffers.back().data(), kOrigin, seed, test.weight});
  }

  const auto result_of = [&](const Combine& run) {
    Bytes result = test.in_place ? buffers[0] : buffer_for(test.destination, pieces, test.dtype);
    if (test.in_place) sources[0].data = result.data();
    const Destination destination = {test.destination, result.data(), kOrigin, test.seed};
    run(pieces, test.dtype, sources, test.divisor, destination);
    for (const Piece& piece : pieces) {
      if (!holds_codes(destination, piece)) unify_nans(locate(destination, piece), piece.numel, test.dtype);
    }
    return result;
  };
  const Bytes expected =
      result_of([](const auto&... arguments) { combine_with(kScalarKernels, arguments...); });
  const Bytes actual = result_of(candidate);
  const auto difference = std::mismatch(expected.begin(), expected.end(), actual.begin()).first;
  if (difference == expected.end()) return "";
  return "byte " + std::to_string(difference - expected.begin()) + " of " + std::to_string(expected.size()) +
         " differs: " + describe_case(test);
}

std::string compare_scales_with_reference(const Measure& measure) {
  const auto scales_by = [](const Measure& measure_all, Dtype dtype) {
    Random random(static_cast<int>(dtype));
    // The tall ones have several stacks of bands, and more of them than a warp has threads.
    std::vector<Scales> shapes = {{nullptr, 1, 1},     {nullptr, 1, 1100},  {nullptr, 260, 1},
                                  {nullptr, 129, 131}, {nullptr, 150, 296}, {nullptr, 4300, 8},
                                  {nullptr, 66'000, 2}};
    if (dtype != Dtype::kFloat32) shapes.pop_back();
    for (int columns = 2; columns < 67; ++columns) shapes.push_back({nullptr, 1 + random.below(9), columns});
    std::vector<Bytes> buffers;
    std::vector<Matrix> matrices;
    for (Scales shape : shapes) {
      std::vector<float> values(shape.rows * shape.columns);
      for (std::int64_t row = 0; row < shape.rows; ++row) {
        const std::span block = std::span(values).subspan(row * shape.columns, shape.columns);
        // Among thousands of rows, a huge one would always hide the others.
        if (shape.rows < 1000) fill_block(block, dtype, random);
        if (shape.rows >= 1000) std::ranges::generate(block, [&] { return random.uniform(); });
        // One column is empty, or in a tall matrix has only the last row to show for itself.
        if (shape.columns > 1 && (shape.rows < 1000 || row + 1 < shape.rows)) block[shape.columns / 2] = 0;
      }
      shape.codes = reinterpret_cast<std::uint8_t*>(buffers.emplace_back(shape.size()).data());
      const std::size_t gap = shape.columns % 16 == 0 ? size_of(dtype) : 0;  // so that no row is aligned
      matrices.push_back({buffers.emplace_back(gap + values.size() * size_of(dtype)).data() + gap, shape});
      kScalarKernels.write(values.data(), static_cast<int>(values.size()), dtype, matrices.back().values);
    }
    measure_all(matrices, dtype);
    return buffers;
  };
  for (const Dtype dtype : kDtypes) {
    if (scales_by(measure, dtype) != scales_by(measure_with(kScalarKernels), dtype))
      return "scales differ at dtype " + std::to_string(static_cast<int>(dtype));
  }
  return "";
}

std::string compare_scales_with_reference(const Kernels& kernels) {
  return compare_scales_with_reference(measure_with(kernels));
}

}  // namespace cgx::codec::testing
