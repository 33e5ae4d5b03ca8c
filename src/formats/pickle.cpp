#include "formats/pickle.h"
#include "support/lists.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_map>

namespace driftline {
namespace {

using Kind = Pickle::Kind;

constexpr std::string_view kPickleWhat = "the pickle";

constexpr auto kHarmless = std::to_array<std::string_view>(
    {"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2",
     "torch._utils._rebuild_tensor_v3", "torch._utils._rebuild_parameter",
     "torch._utils._rebuild_parameter_with_state", "torch._tensor._rebuild_from_type_v2",
     "torch.Size", "torch.device", "__builtin__.set", "builtins.set", "_codecs.encode",
     "numpy.dtype", "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct",
     "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"});

class Machine {
 public:
  explicit Machine(ByteReader bytes) : in_(std::move(bytes)) {}

  Pickle run() {
    for (std::uint8_t code = read<std::uint8_t>(); code != '.'; code = read<std::uint8_t>()) {
      if (!push_atom(code) && !build(code) && !remember(code)) {
        throw in_.damaged(fmt::format("the pickle has an unknown instruction, 0x{:02x}", code));
      }
    }
    pickle_.root = pop();
    return std::move(pickle_);
  }

 private:
  template <typename Integer>
  Integer read() {
    return in_.little_endian<Integer>(kPickleWhat);
  }

  template <typename Length>
  std::string_view counted() {
    return in_.take(read<Length>(), kPickleWhat);
  }

  std::string_view line() {
    const std::string_view text = in_.take(in_.rest().find('\n'), kPickleWhat);
    in_.take(1, kPickleWhat);
    return text;
  }

  // Counts everything that takes memory, since one instruction can copy a long list.
  void spend(std::size_t count) {
    spent_ += count;
    if (spent_ > kMostPickleNodes) {
      throw in_.damaged(fmt::format("the pickle holds more than {} objects", kMostPickleNodes));
    }
  }

  bool push(Pickle::Node node) {
    spend(1 + node.items.size());
    stack_.push_back(pickle_.nodes.size());
    pickle_.nodes.push_back(std::move(node));
    return true;
  }

  std::vector<std::size_t> pop(std::size_t count) {
    if (count > stack_.size()) throw in_.damaged("the pickle takes more than its stack holds");
    std::vector<std::size_t> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::size_t pop() { return pop(1)[0]; }

  std::size_t top() {
    stack_.push_back(pop());
    return stack_.back();
  }

  std::vector<std::size_t> pop_to_mark() {
    if (marks_.empty()) throw in_.damaged("the pickle closes a list that it never opened");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  bool push_global(std::string_view module, std::string_view name) {
    spend(module.size() + name.size());
    pickle_.names.push_back(std::make_shared<std::string>(fmt::format("{}.{}", module, name)));
    return push({.kind = Kind::global, .text = *pickle_.names.back()});
  }

  bool push_long() {
    const std::string_view digits = counted<std::uint8_t>();
    if (digits.size() > sizeof(std::int64_t)) return push({});
    std::int64_t number = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(digits, reinterpret_cast<char*>(&number));
    return push({Kind::integer, number});
  }

  bool push_atom(std::uint8_t code) {
    switch (code) {
      case 'N':
        return push({});
      case 0x88:
      case 0x89:
        return push({Kind::integer, code == 0x88 ? 1 : 0});
      case 'K':
        return push({Kind::integer, read<std::uint8_t>()});
      case 'M':
        return push({Kind::integer, read<std::uint16_t>()});
      case 'J':
        return push({Kind::integer, read<std::int32_t>()});
      case 0x8a:
        return push_long();
      case 'G':
        return push({.text = in_.take(8, kPickleWhat)});
      case 'U':
      case 0x8c:
        return push({.kind = Kind::text, .text = counted<std::uint8_t>()});
      case 'T':
      case 'X':
        return push({.kind = Kind::text, .text = counted<std::uint32_t>()});
      case 'C':
        return push({.text = counted<std::uint8_t>()});
      case 'B':
        return push({.text = counted<std::uint32_t>()});
      case 0x8d:
      case 0x8e:
      case 0x96:
        return push({.text = counted<std::uint64_t>()});
      case 'c': {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case 0x93: {
        const std::vector<std::size_t> parts = pop(2);
        return push_global(pickle_.nodes[parts[0]].text, pickle_.nodes[parts[1]].text);
      }
      default:
        return false;
    }
  }

  bool extend(const std::vector<std::size_t>& items) {
    Pickle::Node& node = pickle_.nodes[top()];
    if (node.kind != Kind::sequence && node.kind != Kind::dictionary) {
      throw in_.damaged("the pickle adds items to something that holds none");
    }
    append(node.items, items);
    return true;
  }

  [[noreturn]] void refuse(std::string_view function) const {
    throw in_.damaged(fmt::format("the pickle calls {}, and was not run", quote(function)))
        .help("only tensors, numbers, text, lists and dicts are read; save just those");
  }

  bool call() {
    const std::vector<std::size_t> parts = pop(2);
    const Pickle::Node& function = pickle_.nodes[parts[0]];
    if (function.kind != Kind::global) refuse("the result of another call");
    if (function.text == "collections.OrderedDict") return push({Kind::dictionary});
    if (!contains(kHarmless, function.text)) refuse(function.text);
    return push(
        {.kind = Kind::call, .text = function.text, .items = pickle_.nodes[parts[1]].items});
  }

  bool build(std::uint8_t code) {
    switch (code) {
      case ')':
      case ']':
      case 0x8f:
        return push({Kind::sequence});
      case '}':
        return push({Kind::dictionary});
      case 0x85:
      case 0x86:
      case 0x87:
        return push({.kind = Kind::sequence, .items = pop(code - 0x84)});
      case 't':
      case 0x91:
        return push({.kind = Kind::sequence, .items = pop_to_mark()});
      case 'a':
        return extend(pop(1));
      case 's':
        return extend(pop(2));
      case 'e':
      case 'u':
      case 0x90:
        return extend(pop_to_mark());
      case 'Q':
        return push({.kind = Kind::persistent, .items = pickle_.nodes[pop()].items});
      case 0x92:  // a constructor with keywords
        pop();
        return call();
      case 'R':
      case 0x81:
        return call();
      case 'i': {
        const std::string_view module = line();
        refuse(fmt::format("{}.{}", module, line()));
      }
      case 'b':  // an object's attributes
      case '0':
        pop();
        return true;
      default:
        return false;
    }
  }

  bool recall(std::uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) throw in_.damaged("the pickle recalls an object that it never made");
    stack_.push_back(found->second);
    return true;
  }

  bool remember(std::uint8_t code) {
    spend(1);
    if (code == 'h') return recall(read<std::uint8_t>());
    if (code == 'j') return recall(read<std::uint32_t>());
    if (code == 0x80 || code == 0x95) {  // the protocol, and a frame's length
      in_.take(code == 0x80 ? 1 : 8, kPickleWhat);
    } else if (code == '(') {
      marks_.push_back(stack_.size());
    } else if (code == 'q' || code == 'r') {
      memo_[code == 'q' ? read<std::uint8_t>() : read<std::uint32_t>()] = top();
    } else if (code == 0x94) {
      memo_.emplace(memo_.size(), top());
    } else {
      return false;
    }
    return true;
  }

  ByteReader in_;
  Pickle pickle_;
  std::vector<std::size_t> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, std::size_t> memo_;
  std::size_t spent_ = 0;
};

}  // namespace

Pickle read_pickle(ByteReader bytes) { return Machine(std::move(bytes)).run(); }

}  // namespace driftline
