// Makes a plain function callable from a program: HW_OPERATOR(name) after its definition.
//
// An operator that treats each token alone has HW_ROW_OPERATOR(name, traits, arguments) instead,
// from which a graph learns how it may be cut up. Both are lists of words.
//
//   traits     product:   it multiplies by a layer's weights, and so is worth sparing tokens
//              encoder:   it may join an encoder's tiled groups, which have products
//              decoder:   it may join a decoder's, which have none
//              tail:      it may run for only the tokens whose logits are wanted
//   arguments  Their names in order, up to the last that has marks or that a graph looks for.
//              :rows      its first dimension has a row for each token
//              :columns   its last dimension has a number for each token
//              :written   the operator writes it, and others of its group may read it
//              :shared    every head reads all of its row
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "tensor.h"

namespace hw {

using Value = std::variant<std::monostate, i64, double, Tensor>;

struct Operator {
  const char* name;
  const char *traits, *arguments;
  i64 arity;
  void (*run)(const Value* arguments);
};

std::vector<Operator>& operators();

template <class T>
T unpack(const Value& value, size_t position) {
  if constexpr (std::is_same_v<T, Value>) {
    return value;
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    if (std::holds_alternative<std::monostate>(value)) return std::nullopt;
    return unpack<Tensor>(value, position);
  } else {
    if (const T* held = std::get_if<T>(&value)) return *held;
    const char* wanted = std::is_same_v<T, Tensor> ? "a tensor"
                         : std::is_same_v<T, i64>  ? "an integer"
                                                   : "a float";
    throw std::invalid_argument("argument " + std::to_string(position + 1) + " must be " + wanted);
  }
}

template <class... Parameters, size_t... I>
void invoke(void (*function)(Parameters...), [[maybe_unused]] const Value* arguments,
            std::index_sequence<I...>) {
  function(unpack<std::decay_t<Parameters>>(arguments[I], I)...);
}

template <auto Function, class... Parameters>
bool add_operator(const char* name, const char* traits, const char* names,
                  void (*)(Parameters...)) {
  operators().push_back({name, traits, names, sizeof...(Parameters), [](const Value* arguments) {
                           invoke(Function, arguments, std::index_sequence_for<Parameters...>{});
                         }});
  return true;
}

#define HW_ROW_OPERATOR(name, traits, arguments) \
  [[maybe_unused]] const bool name##_added = add_operator<name>(#name, traits, arguments, name)
#define HW_OPERATOR(name) HW_ROW_OPERATOR(name, "", "")

}  // namespace hw
