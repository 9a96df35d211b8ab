#include "trial.h"

#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>

#include "ops/scratch.h"

namespace hw {
namespace {

std::minstd_rand generator;

// Values from -2 to 2, with the spread of exponents that trained weights have.
Tensor random_bfloat16(ScratchMatrix& memory, i64 rows, i64 cols) {
  const Tensor t = memory.get(DType::bf16, rows, cols);
  std::generate_n(t.at<uint16_t>(0), rows * cols, [] {
    const float value = (float(generator() % 65536) - 32768) / 16384;
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits >> 16;
  });
  return t;
}

// Any codes will do. The words and the bytes are chosen to mean modest scales in every format.
void fill_records(char* at, const char* end, const Coding& coding) {
  while (at < end) {
    for (i64 i = 0; i < coding.word_bytes(); ++i) *at++ = i % 2 ? 0x2c : 0;
    for (i64 group = 0; group < coding.groups; ++group) {
      at = std::generate_n(at, coding.code_bytes(), [] { return char(generator() >> 8); });
      at = std::generate_n(at, coding.bytes * kPanel, [] { return char(120 + generator() % 8); });
    }
  }
}

// A weight of `outputs` by `inputs`, made of `kinds` random panels in turn, and rows of x for it.
class Product {
 public:
  // Sums in another order differ by a thousandth of this, and one wrong input by many times it.
  static constexpr float kTolerance = 1e-3f;

  Product(const Isa& packer, i64 tag, i64 rows, i64 outputs, i64 inputs, i64 kinds) : tag_(tag) {
    const Format& format = packer.products->formats[tag];
    ScratchMatrix plain;
    const Tensor weight = random_bfloat16(plain, kinds * kPanel, inputs);
    i64 header = 0;
    for (i64 panel = 0; panel < kinds && format.header_steps; ++panel)
      header = std::max(header, format.header_steps(weight, panel));
    const i64 steps = header + ceil_div(inputs, format.step_inputs), width = format.step_elements;
    const i64 panels = ceil_div(outputs, kPanel), bytes = steps * width * size_of(format.type);
    char* data = weights_.get(DType::u8, panels, bytes).data;
    packed_ = {data, format.type, 3, {panels, steps, width}, {steps * width, width, 1}};
    for (i64 panel = 0; panel < panels; ++panel, data += bytes) {
      if (panel >= kinds) {
        std::memcpy(data, data - kinds * bytes, bytes);
      } else if (format.pack_panel) {
        format.pack_panel(packed_, weight, panel);
      } else {
        fill_records(data, data + bytes, format.coding);
      }
    }
    x_ = random_bfloat16(inputs_, rows, inputs);
    out_ = outputs_.get(DType::f32, rows, outputs);
  }

  // The outputs of the last `rows` rows, which last until the next call.
  Tensor run(const Isa& isa, i64 rows) const {
    const Tensor out = out_.slice(0, x_.shape[0] - rows, rows);
    isa.products->formats[tag_].linear({out, x_.slice(0, x_.shape[0] - rows, rows), packed_, {}});
    return out;
  }

 private:
  const i64 tag_;
  ScratchMatrix weights_, inputs_, outputs_;
  Tensor packed_, x_, out_;
};

// One request, whose last tokens attend to all of them.
class Attending {
 public:
  // Weights that are rounded to bfloat16 move a result by up to half of this.
  static constexpr float kTolerance = 0x1p-8f;

  Attending(i64 tokens, i64 size, bool eight_bits = false) : tokens_(tokens), size_(size) {
    const i64 width = 2 * size;
    cache_ = {random_bfloat16(keys_, tokens, width).data,
              DType::bf16,
              4,
              {1, 1, tokens, width},
              {0, 0, width, 1}};
    if (eight_bits) quantize();
    query_ = random_bfloat16(queries_, tokens, kHeads * size);
    out_ = outputs_.get(DType::f32, tokens, kHeads * size);
  }

  Tensor run(const Isa& isa, i64 rows) const {
    const auto last = [&](const Tensor& t) { return t.slice(0, tokens_ - rows, rows); };
    const auto by_head = [&](const Tensor& t) {
      return Tensor{last(t).data, t.type, 3, {rows, kHeads, size_}, {kHeads * size_, size_, 1}};
    };
    i64 query_starts[] = {0, rows}, key_starts[] = {0, tokens_};
    const auto pair = [](i64* at) {
      return Tensor{reinterpret_cast<char*>(at), DType::i64, 1, {2}, {1}};
    };
    const Attention call{by_head(out_),
                         by_head(query_),
                         cache_,
                         pair(query_starts),
                         pair(key_starts),
                         {},
                         {},
                         {},
                         1 / std::sqrt(float(size_)),
                         0,
                         0,
                         true,
                         {}};
    if (!isa.products->dotted_attention(call)) isa.table->attention(call);
    return last(out_);
  }

 private:
  void quantize() {
    const i64 width = 2 * size_ + kKvTrailerBytes;
    const Tensor codes = codes_.get(DType::u8, tokens_, width);
    const Tensor key{cache_.data, DType::bf16, 2, {tokens_, size_}, {2 * size_, 1}};
    Tensor value = key;
    value.data += size_ * size_of(key.type);
    for (i64 t = 0; t < tokens_; ++t) kernels().quantize_kv(codes.row(t), key, value, t);
    cache_ = {codes.data, DType::u8, 4, {1, 1, tokens_, width}, {0, 0, codes.stride[0], 1}};
  }

  static constexpr i64 kHeads = 3;
  const i64 tokens_, size_;
  ScratchMatrix keys_, codes_, queries_, outputs_;
  Tensor cache_, query_, out_;
};

template <class Case>
void check(const std::string& name, const Case& test, i64 rows, const Isa& candidate,
           const Isa& baseline) {
  const auto result = [&](const Isa& isa, i64 count) {
    const Tensor out = test.run(isa, count);
    std::vector<float> values(out.at<float>(0), out.at<float>(count));
    // So that a kernel which writes nothing cannot pass on the results of the one before.
    std::fill(out.at<float>(0), out.at<float>(count), NAN);
    return values;
  };
  const std::vector<float> expected = result(baseline, rows), found = result(candidate, rows);
  float largest = 0;
  for (const float value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < found.size(); ++i) {
    if (!(std::abs(found[i] - expected[i]) <= largest * Case::kTolerance))
      throw std::runtime_error(name + " gives other results");
  }
  for (const i64 count : {1, 3, 9}) {
    const std::vector<float> few = result(candidate, count);
    if (!std::equal(few.rbegin(), few.rend(), found.rbegin()))
      throw std::runtime_error(name + " gives a row other results in a batch than alone");
  }
}

i64 tag_of(const Isa& isa, const std::string& name) {
  i64 tag = 0;
  while (name != isa.products->formats[tag].name) ++tag;
  return tag;
}

// The two take turns, and the best time of each counts, so that other programs disturb neither.
template <class Case>
double speedup(const Case& test, i64 rows, const Isa& candidate, const Isa& baseline) {
  using Clock = std::chrono::steady_clock;
  Clock::duration best[2] = {Clock::duration::max(), Clock::duration::max()};
  const auto deadline = Clock::now() + std::chrono::milliseconds(80);
  for (int i = 0; i < 6 || Clock::now() < deadline; ++i) {
    const auto start = Clock::now();
    test.run(i % 2 ? candidate : baseline, rows);
    best[i % 2] = std::min(best[i % 2], Clock::now() - start);
  }
  return double(best[0].count()) / best[1].count();
}

}  // namespace

void check_results(const Isa& candidate, const Isa& baseline) {
  // Whole tiles and a part of one in every direction, over several passes.
  constexpr i64 kRows = 53, kOutputs = 88, kInputs = 652;
  for (i64 tag = 0; tag < baseline.products->format_count; ++tag) {
    check(std::string("the product on ") + baseline.products->formats[tag].name,
          Product(baseline, tag, kRows, kOutputs, kInputs, ceil_div(kOutputs, kPanel)), kRows,
          candidate, baseline);
  }
  for (const i64 size : {64, 72}) {
    check("attention", Attending(150, size), kRows, candidate, baseline);
    check("8-bit attention", Attending(150, size, true), kRows, candidate, baseline);
  }
}

void compare_speeds(const Isa& candidate, const Isa& baseline, double speedups[kTimedKernels]) {
  const auto product = [&](const char* format, i64 rows, i64 outputs) {
    return speedup(Product(baseline, tag_of(baseline, format), rows, outputs, 2048, 1), rows,
                   candidate, baseline);
  };
  speedups[0] = product("bfloat16", 1, 4096);  // 16 MB, which no core's own cache holds.
  speedups[1] = product("bfloat16", 96, 256);
  speedups[2] = product("int4", 96, 256);
  speedups[3] = speedup(Attending(384, 128), 128, candidate, baseline);
}

}  // namespace hw
