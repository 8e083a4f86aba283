#include "fastmon/kernel_name.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "fastmon/demangle.h"

namespace fastmon {
namespace {

constexpr size_t kLongestShortName = 72;
constexpr int kDeepestLauncher = 4;

// Templates that only launch their first argument.
constexpr auto kLaunchers = std::to_array<std::string_view>(
    {"Kernel", "Kernel2", "Kernel3", "device_kernel", "kernel_entry", "GemmUniversalAdapter"});

// One template serves many operations, which its functor tells apart.
constexpr auto kFunctorKernels =
    std::to_array<std::string_view>({"elementwise_kernel", "reduce_kernel", "multi_tensor_apply_kernel"});

// Identifiers that stand before the functor in those templates' arguments.
constexpr auto kScaffolding = std::to_array<std::string_view>(
    {"gpu_kernel_impl", "BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor",
     "ReduceOp",        "func_wrapper",  "TensorList",    "FusedOptimizerTensorList",
     "TensorIterator",  "OpaqueType",    "BFloat16",      "__nv_",
     "__half",          "instance",      "Float8_",       "unsigned",
     "signed",          "double",        "complex",       "operator",
     "lambda"});

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_identifier(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool holds_any(std::string_view text, const auto& parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != text.npos; });
}

std::string_view unqualified(std::string_view name) {
  const size_t scope = name.rfind("::");
  return scope == name.npos ? name : name.substr(scope + 2);
}

bool is_launcher(std::string_view function) {
  const std::string_view name = unqualified(function);
  return std::ranges::find(kLaunchers, name) != kLaunchers.end() || name.starts_with("enable_");
}

// Back-references can double a name's length again and again, and the demangler has no limit. The product of
// their counts bounds the growth; for PyTorch's kernels it stays below a million.
bool may_explode(std::string_view name) {
  std::map<std::string_view, int> references;
  for (size_t i = 0; (i = name.find_first_of("ST", i)) != name.npos; ++i) {
    const std::string_view rest = name.substr(i, 4);
    const size_t end = rest.find_first_not_of("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    if (end != rest.npos && rest[end] == '_') ++references[rest.substr(0, end)];
  }
  double growth = 1;
  for (const auto& [reference, count] : references) growth *= count;
  return growth > 1 << 20;
}

// The demangler refuses long and cut-off names. Their identifiers and template nesting still tell enough.
std::string outline_mangled(std::string_view name) {
  std::string outline;
  bool scoped = false;
  for (size_t i = 2; i < name.size();) {
    size_t length = 0;
    const char* end = std::from_chars(name.data() + i, name.data() + name.size(), length).ptr;
    const auto start = static_cast<size_t>(end - name.data());
    if (start > i) {
      const std::string_view identifier = name.substr(start, length);
      if (!identifier.starts_with("_GLOBAL__N")) outline.append(scoped ? "::" : "").append(identifier);
      scoped = !outline.empty();
      i = start + identifier.size();
    } else if (name[i] == 'S' || name[i] == 'T') {  // A back-reference.
      i = name.substr(i).starts_with("St") ? i + 2 : std::min(name.find('_', i), name.size()) + 1;
    } else if (name[i] == 'L' && !outline.empty()) {  // A literal.
      i = std::min(name.find('E', i), name.size()) + 1;
    } else {
      if (scoped) outline += name[i] == 'I' ? "<" : ", ";
      scoped = false;
      ++i;
    }
  }
  return outline;
}

// The index past the bracket that closes the one at `open`. Angle brackets in parentheses are comparisons.
size_t past_template(std::string_view text, size_t open) {
  int angles = 0, parentheses = 0;
  for (size_t i = open; i < text.size(); ++i) {
    parentheses += (text[i] == '(') - (text[i] == ')');
    if (parentheses == 0) angles += (text[i] == '<') - (text[i] == '>');
    if (angles == 0) return i + 1;
  }
  return text.size();
}

struct Template {
  std::string_view name, arguments;
};

// The first declarator in the text, past any return type.
Template first_declarator(std::string_view text) {
  for (;;) {
    if (text.starts_with("void ")) text.remove_prefix(5);
    const size_t stop = text.find_first_of("<(,>");
    if (stop == text.npos || text[stop] != '<') return {text.substr(0, stop), {}};
    const size_t end = past_template(text, stop);
    const std::string_view rest = text.substr(end);
    if (!rest.starts_with("::type ")) return {text.substr(0, stop), text.substr(stop + 1, end - stop - 1)};
    text = rest.substr(7);
  }
}

std::string_view functor_in(std::string_view arguments) {
  constexpr size_t kShortestFunctor = 6;
  for (size_t start = 0, end = 0; start < arguments.size(); start = end + 1) {
    for (end = start; end < arguments.size() && is_identifier(arguments[end]);) ++end;
    const std::string_view word = arguments.substr(start, end - start);
    const bool is_scope = arguments.substr(end).starts_with("::");
    const bool is_scaffolding =
        std::ranges::any_of(kScaffolding, [&](auto part) { return word.starts_with(part); });
    if (word.size() >= kShortestFunctor && !is_scope && !is_scaffolding) return word;
  }
  return {};
}

}  // namespace

ParsedKernelName parse_kernel_name(std::string_view name) {
  ParsedKernelName parsed{std::string(name)};
  std::string outline;
  if (name.starts_with("_Z")) {
    if (std::optional<std::string> text = may_explode(name) ? std::nullopt : try_demangle(parsed.demangled)) {
      parsed.demangled = std::move(*text);
    } else {
      outline = outline_mangled(name);
    }
  }
  if (outline.empty()) outline = without_anonymous_namespaces(parsed.demangled);

  Template function = first_declarator(outline);
  for (int depth = 0; depth < kDeepestLauncher && is_launcher(function.name); ++depth) {
    const Template wrapped = first_declarator(function.arguments);
    if (wrapped.name.empty()) break;
    function = wrapped;
  }
  parsed.subject = function.name.empty() ? outline : function.name;
  parsed.arguments = function.arguments;
  return parsed;
}

std::string shorten(const ParsedKernelName& name) {
  std::string_view function = unqualified(name.subject);
  if (function == "kernel" || function == "Kernel" || function == "globalKernel") function = name.subject;

  std::string result(function);
  if (holds_any(function, kFunctorKernels)) {
    const std::string_view functor = functor_in(name.arguments);
    if (!functor.empty()) result.append("<").append(functor).append(">");
  }
  if (result.size() > kLongestShortName) {
    // The end stays, since generated names differ in a trailing number or layout.
    constexpr size_t kTail = 12;
    const size_t head = kLongestShortName - kTail - 3;
    result.replace(head, result.size() - head - kTail, "...");
  }
  return result;
}

}  // namespace fastmon
