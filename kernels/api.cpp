// Decodes programs and runs their calls.
#include "api.h"

#include <pthread.h>

#include <cstring>
#include <mutex>
#include <string>

#include "isa.h"
#include "ops/check.h"
#include "ops/registry.h"
#include "pool.h"
#include "recorder.h"
#include "tiles.h"
#include "trial.h"

namespace hw {

std::vector<Operator>& operators() {
  static std::vector<Operator> all;
  return all;
}

namespace {

// The pool and the shared scratch memory serve one caller at a time.
std::mutex running;

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { running.lock(); }, [] { running.unlock(); },
                   [] {
                     forget_threads();
                     running.unlock();
                   });

class Reader {
 public:
  Reader(const i64* words, i64 count) : next_(words), left_(count) {}

  bool done() const { return left_ <= 0; }

  i64 word() {
    require(left_-- > 0, "the program is cut short");
    return *next_++;
  }

  // Passes the next word if it is `expected`.
  bool skips(i64 expected) { return !done() && *next_ == expected && (word(), true); }

  // The start of a call.
  const Operator& callee(const char*& context) {
    const Operator& op = operators()[in_range(word(), operators().size(), "operator")];
    context = op.name;
    require(word() == op.arity, "wrong number of arguments");
    return op;
  }

  TiledArgument tiled_argument(const std::vector<Value>& inputs, i64 rows) {
    using Kind = TiledArgument::Kind;
    if (skips(kColumns)) {
      const Tensor t = unpack<Tensor>(argument(inputs), 0);
      require(t.cols() == rows, "a tensor does not have a column for each of its group's rows");
      return {Kind::columns, t, 0};
    }
    const Kind kind = skips(kRows) ? Kind::rows : skips(kScratch) ? Kind::scratch : Kind::whole;
    if (kind == Kind::whole) return {kind, argument(inputs), 0};
    const i64 start = kind == Kind::scratch ? word() : 0;
    const Tensor t = tensor(static_cast<DType>(word()), kind == Kind::rows);
    require(t.shape[0] == rows, "a tensor does not have its group's rows");
    return {kind, t, start};
  }

  Value argument(const std::vector<Value>& inputs) {
    switch (const i64 kind = word()) {
      case kNone:
        return {};
      case kInt:
        return word();
      case kFloat: {
        const i64 bits = word();
        double value;
        std::memcpy(&value, &bits, sizeof value);
        return value;
      }
      case kInput:
        return inputs[in_range(word(), inputs.size(), "program input")];
      default:
        return tensor(static_cast<DType>(kind));
    }
  }

 private:
  Tensor tensor(DType type, bool has_address = true) {
    require(type >= DType::f32 && type <= DType::boolean, "unknown kind of argument");
    const i64 dims = word();
    require(dims >= 1 && dims <= kMaxDims, "tensors must have 1 to 4 dimensions");
    Tensor t{reinterpret_cast<char*>(word()), type, static_cast<int>(dims), {}, {}};
    for (int d = 0; d < dims; ++d) t.shape[d] = word();
    for (int d = 0; d < dims; ++d) t.stride[d] = word();
    for (int d = 0; d < dims; ++d) require(t.shape[d] >= 0, "a tensor has a negative size");
    require(t.data || !has_address || t.rows() * t.cols() == 0, "a tensor has no memory");
    return t;
  }

  const i64* next_;
  i64 left_;
};

void run_group(Reader& reader, const std::vector<Value>& inputs, const char*& context) {
  const i64 rows = reader.word(), row_bytes = reader.word(), head_parts = reader.word();
  require(head_parts >= 1, "a group must have at least one part");
  static TiledCalls calls;  // Allocating them each time would take longer than running one token.
  calls.operators.clear(), calls.arguments.clear();
  for (i64 count = reader.word(); count > 0; --count) {
    const Operator* op = calls.operators.emplace_back(&reader.callee(context));
    for (i64 i = 0; i < op->arity; ++i)
      calls.arguments.push_back(reader.tiled_argument(inputs, rows));
  }
  context = "a group of calls";
  run_in_tiles(calls, rows, row_bytes, head_parts);
}

// Runs `body(context)` alone, and turns an exception into a message.
template <class Body>
const char* guarded(Body body) {
  thread_local std::string message;
  const char* context = "kernels";
  try {
    std::lock_guard<std::mutex> lock(running);
    body(context);
    return nullptr;
  } catch (const std::exception& error) {
    message = std::string(context) + ": " + error.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace hw

using namespace hw;

i64 hw_operator(const char* name) {
  for (size_t id = 0; id < operators().size(); ++id) {
    if (std::strcmp(operators()[id].name, name) == 0) return id;
  }
  return -1;
}

const char* hw_describe() {
  using namespace hw;
  static const std::string text = [] {
    std::string lines;
    for (const Operator& op : operators())
      lines += std::string("operator|") + op.name + "|" + op.traits + "|" + op.arguments + "\n";
#define DESCRIBE(Name) lines += std::string("enum|" #Name "|") + k##Name##Members + "\n"
    DESCRIBE(Activation);
    DESCRIBE(Arithmetic);
    DESCRIBE(Function);
    DESCRIBE(Reduction);
    DESCRIBE(Rule);
    return lines;
  }();
  return text.c_str();
}

const char* hw_isas() { return supported_isas(); }

const char* hw_known_isas() { return known_isas(); }

const char* hw_isas_needing_trial() { return isas_needing_trial(); }

const char* hw_format(i64 tag, i64 description[4]) {
  if (tag < 0 || tag >= products().format_count) return nullptr;
  const Format& format = products().formats[tag];
  const i64 values[] = {i64(format.type), format.step_inputs, format.step_elements, kPanel};
  std::copy_n(values, 4, description);
  return format.name;
}

const char* hw_configure(const char* isa, i64 threads) {
  return guarded([&](const char*&) {
    require(threads >= 1 && threads <= kMaxThreads, "the thread count must be from 1 to 1024");
    select_isa(isa);
    set_threads(static_cast<int>(threads));
  });
}

const char* hw_compare(const char* candidate, const char* baseline, double speedups[4]) {
  return guarded([&](const char*& context) {
    context = candidate;
    check_results(find_isa(candidate), find_isa(baseline));
    if (speedups) compare_speeds(find_isa(candidate), find_isa(baseline), speedups);
  });
}

const char* hw_run(const i64* program, i64 words, const i64* inputs, i64 input_words) {
  return guarded([&](const char*& context) {
    static std::vector<Value> given, arguments;
    if (recorder) recorder->resume();
    given.clear();
    for (Reader reader(inputs, input_words); !reader.done();) {
      given.push_back(reader.argument(given));
    }
    for (Reader reader(program, words); !reader.done();) {
      if (reader.skips(kTiled)) {
        if (recorder) recorder->begin_operator(kTiled);
        run_group(reader, given, context);
        continue;
      }
      const Operator& op = reader.callee(context);
      if (recorder) recorder->begin_operator(&op - operators().data());
      arguments.clear();
      for (i64 i = 0; i < op.arity; ++i) arguments.push_back(reader.argument(given));
      op.run(arguments.data());
    }
    if (recorder) recorder->lap();
  });
}
