// Makes a plain function callable from a program: HW_OPERATOR(name) after its definition.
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
bool add_operator(const char* name, void (*)(Parameters...)) {
  operators().push_back({name, sizeof...(Parameters), [](const Value* arguments) {
                           invoke(Function, arguments, std::index_sequence_for<Parameters...>{});
                         }});
  return true;
}

#define HW_OPERATOR(name) [[maybe_unused]] const bool name##_added = add_operator<name>(#name, name)

}  // namespace hw
