#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "common/log.h"

// Values as bytes, between processes that have proved to be the same build. A structure that is not
// plain bytes needs a function Fields(T&), which ties all of its fields.
namespace parley::wire {

template <typename T, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <typename... Arguments, template <typename...> typename Template>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !std::ranges::view<T>;

template <typename T>
void Put(std::string& out, const T& value) {
  if constexpr (Plain<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::ranges::contiguous_range<T>) {
    Put(out, uint64_t{value.size()});
    if constexpr (Plain<std::ranges::range_value_t<T>>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else {
      for (const auto& element : value) Put(out, element);
    }
  } else if constexpr (kIs<T, std::optional> || kIs<T, std::shared_ptr>) {
    Put(out, static_cast<bool>(value));
    if (value) Put(out, *value);
  } else {
    std::apply([&](const auto&... fields) { (Put(out, fields), ...); },
               Fields(const_cast<T&>(value)));
  }
}

template <typename... Values>
std::string Encode(const Values&... values) {
  std::string out;
  (Put(out, values), ...);
  return out;
}

// Reads what Encode wrote, in the same order. A span comes back as a vector.
class Reader {
 public:
  explicit Reader(std::string message) : message_(std::move(message)) {}

  // DATA_LOSS if the message is too short for it. Nothing is allocated for what is not there.
  template <typename T>
  absl::StatusOr<T> Read() {
    T value = Next<T>();
    if (cut_short_) return absl::DataLossError("a message from another rank is cut short");
    return value;
  }

  // For what no caller could go on without.
  template <typename T>
  T Take() {
    absl::StatusOr<T> value = Read<T>();
    PARLEY_CHECK(value.ok());
    return *std::move(value);
  }

 private:
  bool Holds(uint64_t count, size_t bytes_each) {
    cut_short_ |= count > (message_.size() - used_) / bytes_each;
    return !cut_short_;
  }

  void Copy(void* to, size_t bytes) {
    if (bytes == 0 || !Holds(bytes, 1)) return;
    std::memcpy(to, message_.data() + used_, bytes);
    used_ += bytes;
  }

  template <typename T>
  T Next() {
    T value{};
    Get(value);
    return value;
  }

  template <typename T>
  void Get(T& value) {
    if constexpr (Plain<T>) {
      Copy(&value, sizeof value);
    } else if constexpr (std::ranges::contiguous_range<T>) {
      using Element = typename T::value_type;
      const auto count = Next<uint64_t>();
      if (Holds(count, Plain<Element> ? sizeof(Element) : 1)) value.resize(count);
      if constexpr (Plain<Element>) {
        Copy(value.data(), value.size() * sizeof value[0]);
      } else {
        for (auto& element : value) Get(element);
      }
    } else if constexpr (kIs<T, std::optional>) {
      if (Next<uint8_t>() != 0) Get(value.emplace());
    } else if constexpr (kIs<T, std::shared_ptr>) {
      using Element = std::remove_const_t<typename T::element_type>;
      if (Next<uint8_t>() != 0) value = std::make_shared<Element>(Next<Element>());
    } else {
      std::apply([this](auto&... fields) { (this->Get(fields), ...); }, Fields(value));
    }
  }

  std::string message_;
  size_t used_ = 0;
  bool cut_short_ = false;
};

}  // namespace parley::wire
