// Plain data as bytes. Each value is written as its difference from another, usually the one before it:
// a field that is the same takes a bit, and a number that is close takes a byte or two.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "analyzer/infer/pack/fields.h"

namespace fastmon::pack {

template <typename Value>
concept Scalar = std::is_arithmetic_v<Value> || std::is_enum_v<Value>;

template <typename Value>
concept Aggregate = std::is_aggregate_v<Value>;

template <Scalar Value>
uint64_t word_of(Value value) {
  if constexpr (std::is_floating_point_v<Value>) {
    return std::bit_cast<uint64_t>(static_cast<double>(value));
  } else {
    return static_cast<uint64_t>(value);
  }
}

template <Scalar Value>
Value from_word(uint64_t word) {
  if constexpr (std::is_floating_point_v<Value>) {
    return static_cast<Value>(std::bit_cast<double>(word));
  } else {
    return static_cast<Value>(word);
  }
}

// A byte of flags, each for whether a field differs, stands before what the next eight fields hold.
class Packer {
 public:
  template <typename Value>
  Packer& put(const Value& value) {
    put(value, Value{});
    return *this;
  }

  template <Scalar Value>
  void put(const Value& value, const Value& base) {
    const uint64_t change = word_of(value) - word_of(base);
    if (flag(change != 0)) put_number(protozero::encode_zigzag64(static_cast<int64_t>(change)));
  }

  void put(const std::string& text, const std::string& base) {
    if (!flag(text != base)) return;
    put_number(text.size());
    bytes_ += text;
  }

  template <typename Item, size_t kSize>
  void put(const std::array<Item, kSize>& items, const std::array<Item, kSize>& base) {
    if constexpr (Scalar<Item>) {
      if (!flag(items != base)) return;
    }
    for (size_t i = 0; i < kSize; ++i) put(items[i], base[i]);
  }

  template <typename Item>
  void put(const std::vector<Item>& items, const std::vector<Item>&) {
    put(items.size());
    for (size_t i = 0; i < items.size(); ++i)
      i == 0 ? static_cast<void>(put(items[0])) : put(items[i], items[i - 1]);
  }

  template <typename Key, typename Item>
  void put(const std::map<Key, Item>& items, const std::map<Key, Item>&) {
    put(std::vector<std::pair<Key, Item>>(items.begin(), items.end()));
  }

  template <typename First, typename Second>
  void put(const std::pair<First, Second>& pair, const std::pair<First, Second>& base) {
    put(pair.first, base.first);
    put(pair.second, base.second);
  }

  template <typename Item>
  void put(const std::optional<Item>& item, const std::optional<Item>& base) {
    flag(item.has_value());
    if (item) put(*item, base.value_or(Item{}));
  }

  template <typename... Kinds>
  void put(const std::variant<Kinds...>& value, const std::variant<Kinds...>& base) {
    put(value.index(), base.index());
    std::visit(
        [&]<typename Kind>(const Kind& held) {
          const Kind* before = std::get_if<Kind>(&base);
          this->put(held, before != nullptr ? *before : Kind{});
        },
        value);
  }

  template <Aggregate Value>
  void put(const Value& value, const Value& base) {
    const auto before = fields_of(base);
    std::apply(
        [&](const auto&... field) {
          std::apply([&](const auto&... old) { (this->put(field, old), ...); }, before);
        },
        fields_of(value));
  }

  // What follows can be read by an Unpacker of its own.
  void end_block() { flags_left_ = 0; }

  size_t size() const { return bytes_.size(); }
  std::string take() { return std::move(bytes_); }

 private:
  bool flag(bool set) {
    if (flags_left_ == 0) {
      flags_at_ = bytes_.size();
      flags_left_ = 8;
      bytes_ += '\0';
    }
    --flags_left_;
    if (set) bytes_[flags_at_] = static_cast<char>(bytes_[flags_at_] | 1 << flags_left_);
    return set;
  }

  void put_number(uint64_t number) { protozero::add_varint_to_buffer(&bytes_, number); }

  std::string bytes_;
  size_t flags_at_ = 0;
  int flags_left_ = 0;
};

// Each get() takes the base that put() was given, and changes it into the value. Throws std::runtime_error
// where the bytes end too soon.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes = {}) : rest_(bytes) {}

  template <typename Value>
  Value next() {
    Value value{};
    get(value);
    return value;
  }

  template <Scalar Value>
  void get(Value& value) {
    if (!flag()) return;
    const auto change = static_cast<uint64_t>(protozero::decode_zigzag64(get_number()));
    value = from_word<Value>(word_of(value) + change);
  }

  void get(std::string& text) {
    if (!flag()) return;
    const uint64_t size = get_number();
    if (size > rest_.size()) fail();
    text = rest_.substr(0, size);
    rest_.remove_prefix(size);
  }

  template <typename Item, size_t kSize>
  void get(std::array<Item, kSize>& items) {
    if (Scalar<Item> && !flag()) return;
    for (Item& item : items) get(item);
  }

  template <typename Item>
  void get(std::vector<Item>& items) {
    const auto size = next<size_t>();
    if (size / 8 > rest_.size()) fail();
    items.clear();
    items.reserve(size);
    for (Item item{}; items.size() < size; items.push_back(item)) get(item);
  }

  template <typename Key, typename Item>
  void get(std::map<Key, Item>& items) {
    const auto pairs = next<std::vector<std::pair<Key, Item>>>();
    items = {pairs.begin(), pairs.end()};
  }

  template <typename First, typename Second>
  void get(std::pair<First, Second>& pair) {
    get(pair.first);
    get(pair.second);
  }

  template <typename Item>
  void get(std::optional<Item>& item) {
    if (!flag()) return item.reset();
    get(item ? *item : item.emplace());
  }

  template <typename... Kinds>
  void get(std::variant<Kinds...>& value) {
    size_t index = value.index();
    get(index);
    if (index >= sizeof...(Kinds)) fail();
    if (index != value.index()) value = std::array{std::variant<Kinds...>(Kinds{})...}[index];
    std::visit([&](auto& held) { this->get(held); }, value);
  }

  template <Aggregate Value>
  void get(Value& value) {
    std::apply([&](auto&... field) { (this->get(field), ...); }, fields_of(value));
  }

 private:
  [[noreturn]] static void fail() { throw std::runtime_error("packed data is damaged"); }

  uint8_t get_byte() {
    if (rest_.empty()) fail();
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return byte;
  }

  bool flag() {
    if (flags_left_ == 0) {
      flags_ = get_byte();
      flags_left_ = 8;
    }
    return (flags_ >> --flags_left_ & 1) != 0;
  }

  [[gnu::noinline, gnu::flatten]] uint64_t get_number() try {
    const char *next = rest_.data(), *const end = next + rest_.size();
    const uint64_t number = protozero::decode_varint(&next, end);
    rest_ = {next, end};
    return number;
  } catch (const protozero::exception&) {
    fail();
  }

  std::string_view rest_;
  unsigned flags_ = 0;
  int flags_left_ = 0;
};

template <typename Value>
std::string bytes_of(const Value& value) {
  return Packer().put(value).take();
}

}  // namespace fastmon::pack
