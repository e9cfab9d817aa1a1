// Reads bracketed binary trees: (3 (2 a) (4 film))
#include <charconv>
#include <stdexcept>
#include <string_view>

#include "trees/topology.h"

namespace torchops {
namespace {

// ASCII only: words may hold a no-break space.
constexpr std::string_view kSpaces = " \t\r\n\v\f";
constexpr std::string_view kBreaks = " \t\r\n\v\f()";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

class LineParser {
 public:
  LineParser(std::string_view text, size_t number, TopologyBuilder& builder,
             std::vector<std::string>& words)
      : rest_(text), number_(number), builder_(builder), words_(words) {
    if (rest_.substr(0, kByteOrderMark.size()) == kByteOrderMark)
      rest_.remove_prefix(kByteOrderMark.size());
  }

  void run() {
    std::string_view token = next();
    if (token.empty()) return;
    if (token != "(") refuse("an opening bracket", token);
    do {
      if (token == "(") {
        open();
      } else if (token == ")") {
        close();
      } else if (token.empty()) {
        refuse("a closing bracket", token);
      } else {
        refuse("a child in brackets, or a closing bracket", token);
      }
      token = next();
    } while (!open_.empty());
    if (!token.empty())
      refuse("one tree with balanced brackets, and then the end of the line", token);
  }

 private:
  struct Open {
    int64_t label;
    int count;
    int64_t children[2];
  };

  std::string_view next() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kSpaces), rest_.size()));
    const std::string_view token =
        rest_.substr(0, std::max<size_t>(rest_.find_first_of(kBreaks), 1));
    rest_.remove_prefix(token.size());
    return token;
  }

  void open() {
    if (!open_.empty() && open_.back().count == 2)
      refuse("two children of a node", "a third child", false);
    const std::string_view digits = next();
    int64_t label = 0;
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(end - digits.size(), end, label);
    if (error != std::errc() || stop != end) refuse("an integer label", digits);
    const std::string_view before = rest_;
    const std::string_view word = next();
    if (word.empty() || word == "(" || word == ")") {
      rest_ = before;
      open_.push_back({label, 0, {}});
      return;
    }
    if (const std::string_view after = next(); after != ")")
      refuse("a closing bracket after a leaf's one word, and no other child", after);
    words_.emplace_back(word);
    attach(builder_.add_leaf(label));
  }

  void close() {
    const Open node = open_.back();
    if (node.count != 2)
      refuse("a word or two children", node.count == 0 ? "no child" : "one child", false);
    open_.pop_back();
    attach(builder_.add_inner(node.label, node.children[0], node.children[1]));
  }

  void attach(int64_t node) {
    if (open_.empty()) return builder_.add_root(node);
    open_.back().children[open_.back().count++] = node;
  }

  [[noreturn]] void refuse(const std::string& expected, std::string_view found,
                           bool quoted = true) const {
    // A long token is cut between characters, not inside one.
    size_t length = std::min<size_t>(found.size(), 40);
    while (length < found.size() && (static_cast<unsigned char>(found[length]) & 0xC0U) == 0x80U)
      ++length;
    const std::string text(found.substr(0, length));
    throw std::invalid_argument("Forest.parse: line " + std::to_string(number_) + ": expected " +
                                expected + ", but got " +
                                (found.empty() ? "the end of the line"
                                 : quoted      ? '"' + text + '"'
                                               : text));
  }

  std::string_view rest_;
  size_t number_;
  TopologyBuilder& builder_;
  std::vector<std::string>& words_;
  std::vector<Open> open_;
};

}  // namespace

Topology parse_trees(const std::vector<std::string>& lines, std::vector<std::string>& words) {
  TopologyBuilder builder;
  for (size_t i = 0; i < lines.size(); ++i) LineParser(lines[i], i + 1, builder, words).run();
  return builder.finish();
}

}  // namespace torchops
