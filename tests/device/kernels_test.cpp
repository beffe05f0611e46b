#include "crossdock/kernels.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "crossdock/error.hpp"
#include "reference.hpp"

namespace crossdock {
namespace {

using namespace reference;
using Codes = std::vector<std::uint32_t>;

/// Checks `kernel` on every target, in a mode that it must overcome and then put back.
void expectCodes(const std::function<Tensor()>& kernel, const Codes& expected) {
  onEveryTarget([&] {
    const SloppyMode sloppy;
    ASSERT_EQ(codesOf(kernel()), expected);
    ASSERT_TRUE(SloppyMode::active());
  });
}

Codes tabulate(const Tensor& shape, DType dtype, const std::function<float(std::int64_t, std::int64_t)>& value) {
  Codes codes;
  for (std::int64_t r = 0; r < shape.rows; ++r) {
    for (std::int64_t c = 0; c < shape.cols; ++c) codes.push_back(encode(dtype, value(r, c)));
  }
  return codes;
}

/// Runs `body` on tensors of every type and kind of value, with odd widths, alignments and strides.
void forManyTensors(const std::function<void(const Tensor&, std::mt19937&)>& body) {
  std::mt19937 random(4);
  for (const DType dtype : kSummable) {
    for (const Values values : kAllValues) {
      for (const std::int64_t cols : {0, 1, 5, 16, 33, 128, 129, 256, 777}) {
        SCOPED_TRACE(std::string(nameOf(dtype)) + " x " + std::to_string(cols));
        body(randomTensor(random, values, dtype, 3, cols, random() % 8, 1 + random() % 2), random);
        if (testing::Test::HasFailure()) return;
      }
    }
  }
}

void expectConversions(const Tensor& x) {
  for (const DType to : kSummable) {
    expectCodes([&] { return convert(x, to); }, tabulate(x, to, [&](auto r, auto c) { return valueAt(x, r, c); }));
  }
}

TEST(Reference, AgreesWithWellKnownCodes) {
  EXPECT_EQ(encode(DType::kBF16, 1.00390625F), 0x3F80U);
  EXPECT_EQ(encode(DType::kBF16, 1.01171875F), 0x3F82U);
  EXPECT_EQ(encode(DType::kFP16, 65519), 0x7BFFU);
  EXPECT_EQ(encode(DType::kFP16, 65520), 0x7C00U);
  EXPECT_EQ(encode(DType::kFP32, -0x1p-149F), 0x80000001U);
  EXPECT_EQ(encode(DType::kFP8E4M3, -1000), 0xFEU);
  EXPECT_EQ(decode(DType::kFP8E4M3, 0x7E), 448);
  EXPECT_EQ(decode(DType::kFP8E4M3, 0x01), 0x1p-9F);
  EXPECT_EQ(decode(DType::kFP16, 0x8001), -0x1p-24F);
}

TEST(Convert, MatchesTheReference) {
  forManyTensors([](const Tensor& x, std::mt19937&) { expectConversions(x); });
}

TEST(Convert, RoundsOnBothSidesOfEveryTie) {
  for (const DType dtype : {DType::kBF16, DType::kFP16}) {
    const Tensor x = Tensor::empty(DType::kFP32, 3, 32768);
    for (std::uint32_t code = 0; code < 32768; ++code) {
      const float step = decode(dtype, code | 1) - decode(dtype, code & ~1U);
      const std::uint32_t tie = encode(DType::kFP32, decode(dtype, code) + step / 2);
      for (const std::uint32_t r : {0, 1, 2}) setCode(x, r, code, (tie + r - 1) | (code / 2 % 2) << 31);
    }
    expectCodes([&] { return convert(x, dtype); },
                tabulate(x, dtype, [&](auto r, auto c) { return valueAt(x, r, c); }));
  }
}

TEST(ScaleRows, MatchesTheReferenceInPlaceAndOutOfPlace) {
  forManyTensors([](const Tensor& x, std::mt19937& random) {
    const Tensor factors = randomTensor(random, kAllValues[random() % 4], DType::kFP32, x.rows, 1, 1, 3);
    const Codes expected =
        tabulate(x, x.dtype, [&](auto r, auto c) { return valueAt(x, r, c) * valueAt(factors, r, 0); });
    expectCodes([&] { return scaleRows(x, factors); }, expected);

    const Guarded memory(x.rows * x.rowBytes(), random() % 64);
    const auto inPlace = [&] {
      Tensor copy = Tensor::view(memory.data(), x.dtype, x.rows, x.cols);
      std::copy_n(x.clone().row(0), x.rows * x.rowBytes(), memory.data());
      scaleRows(copy, factors, copy);
      return copy;
    };
    expectCodes(inPlace, expected);
    EXPECT_TRUE(memory.intact());
  });
}

TEST(ScaleRows, ReadsOverlappingInputBeforeOverwritingIt) {
  std::vector<float> memory{2, 3, 4, 5, 0};
  const Tensor x = Tensor::view(memory.data(), DType::kFP32, 4, 1);
  scaleRows(x, x, Tensor::view(memory.data() + 1, DType::kFP32, 4, 1));
  EXPECT_EQ(memory, (std::vector<float>{2, 4, 9, 16, 25}));
}

float referenceDot(const Tensor& a, const Tensor& b, std::int64_t row) {
  std::vector<float> partials(256);
  for (std::int64_t c = 0; c < a.cols; ++c) partials[c % 256] += valueAt(a, row, c) * valueAt(b, row, c);
  for (int half = 128; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) partials[j] += partials[j + half];
  }
  return partials[0];
}

TEST(DotRows, AddsInTheDocumentedOrder) {
  forManyTensors([](const Tensor& a, std::mt19937& random) {
    const Tensor b = randomTensor(random, Values::kOrdinary, a.dtype, a.rows, a.cols, random() % 8, 1 + random() % 2);
    Codes expected(a.rows);
    for (std::int64_t r = 0; r < a.rows; ++r) expected[r] = encode(DType::kFP32, referenceDot(a, b, r));
    expectCodes([&] { return dotRows(a, b); }, expected);
  });
}

struct Recipe {
  std::int64_t blockCols;
  float smallestAmax;
  ScaleFormat format;

  [[nodiscard]] Quantized run(const Tensor& x) const {
    return blockCols == 32 ? quantizeMxfp8(x) : quantizeFp8(x, format);
  }
};
constexpr Recipe kRecipes[] = {{128, 1e-4F, ScaleFormat::kFloat},
                               {128, 1e-4F, ScaleFormat::kPowerOfTwo},
                               {128, 1e-4F, ScaleFormat::kUE8M0},
                               {32, 0, ScaleFormat::kUE8M0}};

void expectQuantization(const Tensor& x, const Recipe& recipe) {
  Codes values;
  Codes scales;
  Codes restored;
  for (std::int64_t r = 0; r < x.rows; ++r) {
    for (std::int64_t begin = 0; begin < x.cols; begin += recipe.blockCols) {
      const std::int64_t end = std::min(x.cols, begin + recipe.blockCols);
      float amax = recipe.smallestAmax;
      for (std::int64_t c = begin; c < end; ++c) {
        if (std::isfinite(valueAt(x, r, c))) amax = std::max(amax, std::fabs(valueAt(x, r, c)));
      }
      float scale = amax * (1.0F / 448);
      int exponent = -127;
      while (std::ldexp(1.0F, exponent) < scale) ++exponent;
      if (recipe.format != ScaleFormat::kFloat) scale = std::ldexp(1.0F, exponent);
      const float factor = recipe.format == ScaleFormat::kFloat ? 448 / amax : 1 / scale;

      scales.push_back(recipe.format == ScaleFormat::kUE8M0 ? exponent + 127 : encode(DType::kFP32, scale));
      for (std::int64_t c = begin; c < end; ++c) {
        values.push_back(encode(DType::kFP8E4M3, valueAt(x, r, c) * factor));
        restored.push_back(encode(x.dtype, decode(DType::kFP8E4M3, values.back()) * scale));
      }
    }
  }
  expectCodes([&] { return recipe.run(x).values; }, values);
  expectCodes([&] { return recipe.run(x).scales; }, scales);
  expectCodes([&] { return dequantize(recipe.run(x), x.dtype); }, restored);
}

TEST(Quantize, MatchesTheReference) {
  forManyTensors([](const Tensor& x, std::mt19937&) {
    for (const Recipe& recipe : kRecipes) expectQuantization(x, recipe);
  });
}

TEST(Quantize, RoundsOnBothSidesOfEveryTie) {
  // 448 leads each row, so the scale is 1 and the other values reach the rounding unchanged.
  const Tensor x = Tensor::empty(DType::kFP32, 0x7E, 4);
  for (std::uint32_t code = 0; code < 0x7E; ++code) {
    const float tie = (decode(DType::kFP8E4M3, code) + decode(DType::kFP8E4M3, code + 1)) / 2;
    setCode(x, code, 0, encode(DType::kFP32, 448));
    for (const std::uint32_t c : {1, 2, 3}) setCode(x, code, c, encode(DType::kFP32, tie) + c - 2);
  }
  for (const Recipe& recipe : kRecipes) expectQuantization(x, recipe);
  EXPECT_EQ(codesOf(quantizeMxfp8(x).scales), Codes(0x7E, 127));
}

TEST(Quantize, KeepsScalesFiniteForZerosNansAndInfinities) {
  const std::vector<float> rows{0, 0, 0, INFINITY, -NAN, -896};
  const Tensor x = Tensor::view(rows.data(), DType::kFP32, 2, 3);
  const Quantized plain = quantizeFp8(x);
  EXPECT_EQ(codesOf(plain.values), (Codes{0, 0, 0, 0x7F, 0x7F, 0xFE}));
  EXPECT_FLOAT_EQ(valueAt(plain.scales, 0, 0), 1e-4F / 448);
  EXPECT_FLOAT_EQ(valueAt(plain.scales, 1, 0), 2);
  EXPECT_EQ(codesOf(quantizeMxfp8(x).scales), (Codes{0, 128}));
}

TEST(Dequantize, DecodesEveryValueUnderEveryScaleInColumnMajorOrder) {
  Quantized x{.values = Tensor::empty(DType::kFP8E4M3, 1, 256),
              .scales = Tensor::empty(DType::kUInt8, 256, 2),
              .blockCols = 200};
  x.values.rows = 256;
  x.values.rowStride = 0;
  x.scales.rowStride = 1;
  x.scales.colStride = 256;
  for (std::uint32_t code = 0; code < 256; ++code) {
    setCode(x.values, 0, code, code);
    setCode(x.scales, code, 0, code);
    setCode(x.scales, code, 1, 255 - code);
  }
  const auto value = [&](std::int64_t r, std::int64_t c) {
    const auto code = static_cast<int>(codeAt(x.scales, r, c / 200));
    return valueAt(x.values, r, c) * (code == 255 ? NAN : std::ldexp(1.0F, code - 127));
  };
  for (const DType to : kSummable) expectCodes([&] { return dequantize(x, to); }, tabulate(x.values, to, value));
}

TEST(Kernels, AcceptTensorsWithoutElements) {
  const Tensor none = Tensor::view(nullptr, DType::kBF16, 0, 130);
  EXPECT_EQ(convert(none, DType::kFP32).cols, 130);
  EXPECT_EQ(scaleRows(none, Tensor::view(nullptr, DType::kFP32, 0, 1)).rows, 0);
  EXPECT_EQ(dotRows(none, none).rows, 0);
  EXPECT_EQ(quantizeFp8(none).scales.cols, 2);
  EXPECT_EQ(dequantize(quantizeMxfp8(none), DType::kFP16).cols, 130);
}

void expectRefusal(const std::function<void()>& call, const std::string& words) {
  try {
    call();
    ADD_FAILURE() << "accepted; expected: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

TEST(Kernels, NameTheArgumentThatIsWrong) {
  const Tensor x = Tensor::empty(DType::kBF16, 2, 40);
  const Tensor factors = Tensor::empty(DType::kFP32, 2, 1);
  const auto strided = [&](std::int64_t rowStride) {
    Tensor tensor = x;
    tensor.rowStride = rowStride;
    return tensor;
  };
  const Tensor fp8 = Tensor::empty(DType::kFP8E4M3, 2, 40);

  expectRefusal([&] { (void)convert(x, DType::kInt32); }, "convert: dtype is int32; use bf16");
  expectRefusal([&] { (void)quantizeFp8(fp8); }, "quantizeFp8: x is fp8_e4m3");
  expectRefusal([&] { (void)quantizeFp8(x, ScaleFormat{9}); }, "format is 9");
  expectRefusal([&] { (void)quantizeMxfp8(Tensor::view(nullptr, DType::kFP16, 1, 1)); }, "its data is null");
  expectRefusal([&] { (void)quantizeMxfp8(Tensor::view(x.data, DType::kFP16, -1, 1)); }, "x is fp16 [-1, 1]");
  expectRefusal([&] { (void)dotRows(strided(-40), x); }, "dotRows: a has strides [-40, 1]");
  expectRefusal([&] { (void)dotRows(x, strided(INT64_MAX)); }, "dotRows: b has strides");
  expectRefusal([&] { (void)dotRows(x, factors); }, "b is fp32 [2, 1]; it must be bf16 [2, 40]");
  expectRefusal([&] { (void)scaleRows(x, x); }, "factors is bf16 [2, 40]; it must be fp32 [2, 1]");
  expectRefusal([&] { scaleRows(x, factors, strided(39)); }, "a row stride of at least 40");
  expectRefusal([&] { (void)dequantize({fp8, factors, 32}, DType::kBF16); }, "it must be fp32 [2, 2]");
  expectRefusal([&] { (void)dequantize({fp8, factors, 0}, DType::kBF16); }, "blockCols is 0");
  expectRefusal([&] { (void)dequantize({x, factors}, DType::kBF16); }, "values is bf16");
}

/// A tensor of the same type and shape whose rows, or else columns, lie apart.
Tensor spaciousLike(const Tensor& tensor, bool columnMajor = false) {
  Tensor result = Tensor::empty(tensor.dtype, tensor.rows + 2, tensor.cols + 3);
  if (columnMajor) {
    result.colStride = result.rows;
    result.rowStride = 1;
  }
  result.rows = tensor.rows;
  result.cols = tensor.cols;
  return result;
}

TEST(CallersTensors, GetWhatWouldHaveBeenReturned) {
  forManyTensors([](const Tensor& x, std::mt19937& random) {
    const auto expectFilled = [](const Tensor& expected, const std::function<void(const Tensor&)>& fill) {
      const Tensor out = spaciousLike(expected);
      fill(out);
      EXPECT_EQ(codesOf(out), codesOf(expected));
    };
    expectFilled(convert(x, DType::kFP16), [&](const Tensor& out) { convert(x, out); });
    expectFilled(dotRows(x, x), [&](const Tensor& out) { dotRows(x, x, out); });

    const Quantized fp8 = quantizeFp8(x);
    const Tensor scales = spaciousLike(fp8.scales, random() % 2 == 0);
    expectFilled(fp8.values, [&](const Tensor& out) { quantizeFp8(x, ScaleFormat::kFloat, out, scales); });
    EXPECT_EQ(codesOf(scales), codesOf(fp8.scales));
    expectFilled(dequantize(fp8, x.dtype), [&](const Tensor& out) { dequantize(fp8, out); });
    const Quantized mxfp8 = quantizeMxfp8(x);
    expectFilled(mxfp8.values, [&](const Tensor& out) { quantizeMxfp8(x, out, spaciousLike(mxfp8.scales)); });
  });
}

TEST(CallersTensors, MayOverlapTheInputButNotThemselves) {
  std::vector<float> memory{1, 2, 3, 4};
  const Tensor wide = Tensor::view(memory.data(), DType::kFP32, 4, 1);
  const Tensor narrow = Tensor::view(memory.data(), DType::kBF16, 4, 1);
  convert(wide, narrow);
  convert(narrow, wide);
  EXPECT_EQ(memory, (std::vector<float>{1, 2, 3, 4}));

  Tensor piled = wide;
  piled.rowStride = 0;
  EXPECT_THROW(dotRows(wide, wide, piled), Error);
  EXPECT_THROW(quantizeFp8(wide, ScaleFormat::kFloat, Tensor::empty(DType::kFP8E4M3, 4, 1), piled), Error);
  EXPECT_THROW(quantizeMxfp8(wide, Tensor::empty(DType::kFP8E4M3, 4, 1), wide), Error);
  EXPECT_THROW(convert(wide, Tensor::empty(DType::kFP32, 4, 2)), Error);
}

}  // namespace
}  // namespace crossdock
