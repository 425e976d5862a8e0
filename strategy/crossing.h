#pragma once

// Lets Python call the objects that know nothing of torch, whose custom classes take only a few types.
//
// An enum or any integer crosses as an int, and a shared object as a custom class. A struct with `fields()`
// is returned as a tuple. As a method's only parameter, it is spread into one argument for each field.

#include <torch/custom_class.h>

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "ops/group/work.h"

namespace cgx::strategy {

template <typename T>
struct Held final : torch::CustomClassHolder {
  explicit Held(std::shared_ptr<T> object) : it(std::move(object)) {}
  std::shared_ptr<T> it;
};

template <typename T>
c10::intrusive_ptr<Held<T>> hold(std::shared_ptr<T> object) {
  return c10::make_intrusive<Held<T>>(std::move(object));
}

namespace crossing {

template <typename T, template <typename...> class Template>
inline constexpr bool kIsA = false;
template <template <typename...> class Template, typename... Parts>
inline constexpr bool kIsA<Template<Parts...>, Template> = true;

template <typename T>
concept Whole = std::is_enum_v<T> || std::is_same_v<T, int>;
template <typename T>
concept Struct = requires(T value) {
  value.fields();
};

template <typename T>
auto to_python(T value) {
  if constexpr (Whole<T>) {
    return static_cast<std::int64_t>(value);
  } else if constexpr (Struct<T>) {
    return std::apply([](auto&... field) { return std::make_tuple(to_python(field)...); }, value.fields());
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? std::make_optional(to_python(*value)) : std::nullopt;
  } else if constexpr (kIsA<T, std::vector>) {
    return c10::fmap(value, [](const auto& each) { return to_python(each); });
  } else if constexpr (kIsA<T, std::shared_ptr>) {
    return hold(std::move(value));
  } else {
    return value;
  }
}

template <typename T>
using Python = decltype(to_python(std::declval<T>()));

template <typename T>
T from_python(const Python<T>& value) {
  if constexpr (kIsA<T, std::vector>) {
    return c10::fmap(value, from_python<typename T::value_type>);
  } else if constexpr (kIsA<T, std::shared_ptr>) {
    return value->it;
  } else {
    return static_cast<T>(value);
  }
}

template <typename... Types>
struct Parameters {
  using Given = std::tuple<Types...>;
  static auto call(const auto& function, auto&&... given) { return function(given...); }
};

template <Struct T>
struct Parameters<T> {
  using Given = decltype(std::apply([](auto... field) { return std::tuple(field...); }, T().fields()));
  static auto call(const auto& function, auto&&... given) { return function(T{given...}); }
};

// Returns a function of any `Self` and of Python's arguments.
template <typename List, typename... Self, typename... Given>
auto adapt(std::type_identity<std::tuple<Given...>> /*given*/, auto function) {
  return [function](const Self&... self, const Python<Given>&... given) {
    return group::with_torch_errors([&] {
      const auto bound = [&](const auto&... arguments) { return function(*self->it..., arguments...); };
      if constexpr (std::is_void_v<decltype(List::call(bound, from_python<Given>(given)...))>) {
        List::call(bound, from_python<Given>(given)...);
      } else {
        return to_python(List::call(bound, from_python<Given>(given)...));
      }
    });
  };
}

template <typename List, typename... Self>
auto adapt(auto function) {
  return adapt<List, Self...>(std::type_identity<typename List::Given>(), function);
}

}  // namespace crossing

// These give what torch's `def` takes.
template <typename T, typename Result, typename... Types>
auto method(Result (T::*pointer)(Types...)) {
  using List = crossing::Parameters<std::decay_t<Types>...>;
  return crossing::adapt<List, c10::intrusive_ptr<Held<T>>>(std::mem_fn(pointer));
}

template <typename T, typename Result, typename... Types>
auto method(Result (T::*pointer)(Types...) const) {
  using List = crossing::Parameters<std::decay_t<Types>...>;
  return crossing::adapt<List, c10::intrusive_ptr<Held<T>>>(std::mem_fn(pointer));
}

template <typename Result, typename... Types>
auto function(Result (*pointer)(Types...)) {
  return crossing::adapt<crossing::Parameters<std::decay_t<Types>...>>(pointer);
}

template <typename T, typename... Types>
auto constructor() {
  return torch::init(crossing::adapt<crossing::Parameters<Types...>>(
      [](const auto&... arguments) { return std::make_shared<T>(arguments...); }));
}

}  // namespace cgx::strategy
