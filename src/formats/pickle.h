// Parses a pickle into plain data. Nothing is imported, constructed or run: a call becomes a node
// that names its function, and a call of anything but the rebuilders of tensors, arrays and plain
// containers is an error.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "formats/byte_reader.h"

namespace driftline {

inline constexpr std::size_t kMostPickleNodes = 20'000'000;

struct Pickle {
  enum class Kind : std::uint8_t {
    other,       // None, a float or bytes
    integer,     // booleans too
    text,        //
    global,      // `text` is "module.name"
    sequence,    // a tuple, list or set
    dictionary,  // `items` holds keys and values in turn
    call,        // of the global `text`, on `items`
    persistent,  // `items` is the id
  };

  struct Node {
    Kind kind = Kind::other;
    std::int64_t number = 0;
    std::string_view text;           // lives as long as the pickle and its source
    std::vector<std::size_t> items;  // into `nodes`; they may repeat, and form cycles
  };

  std::vector<Node> nodes;
  std::size_t root = 0;
  std::vector<std::shared_ptr<const std::string>> names;
};

// Reads the binary protocols, 2 to 5. Throws Error if the pickle is damaged or calls anything else.
Pickle read_pickle(ByteReader bytes);

}  // namespace driftline
