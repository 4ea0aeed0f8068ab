#include "worker/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/jinja/methods.h"

namespace parley::jinja {
namespace {

using Type = Token::Type;
constexpr size_t kNone = std::string_view::npos;

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  absl::StatusOr<std::vector<Token>> Run() {
    while (at_ < source_.size()) {
      if (const absl::Status status = ReadTextAndTag(); !status.ok()) {
        return WithContext(status, absl::StrFormat("line %d", Line()));
      }
    }
    Emit(Type::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char Peek(size_t ahead = 0) const {
    return at_ + ahead < source_.size() ? source_[at_ + ahead] : '\0';
  }

  bool Take(std::string_view text) {
    const bool found = source_.substr(at_).starts_with(text);
    if (found) at_ += text.size();
    return found;
  }

  void SkipSpace() {
    while (at_ < source_.size() && IsSpace(CharacterAt(source_, at_))) {
      at_ = NextCharacter(source_, at_);
    }
  }

  int Line() {
    for (; counted_ < at_; ++counted_) line_ += source_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  void Emit(Type type, std::string_view text) {
    tokens_.push_back({type, std::string(text), Line()});
  }

  // Takes "}}", "%}" or "#}" with its sign, and the white space that goes with it.
  bool TakeClose(char kind) {
    const std::string close = {kind == '{' ? '}' : kind, '}'};
    if (Take('-' + close)) {
      SkipSpace();
    } else if (Take(close)) {
      if (kind != '{') Take("\n");
    } else {
      return kind != '{' && Take('+' + close);
    }
    return true;
  }

  // Emits the text up to the tag at `tag`, less the white space that the tag strips.
  void TakeTextAndOpening(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    const bool starts_line = at_ == 0 || source_[at_ - 1] == '\n';
    at_ = tag + 2;
    if (Take("-")) {
      text = text.substr(0, EndWithoutSpace(text));
    } else if (!Take("+") && source_[tag + 1] != '{') {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || starts_line) && EndWithoutSpace(text) <= line) text = text.substr(0, line);
    }
    if (!text.empty()) Emit(Type::kText, text);
  }

  // Takes the rest of a tag that holds just this word.
  bool TakeLoneWord(std::string_view word) {
    const size_t start = at_;
    SkipSpace();
    if (Take(word)) {
      SkipSpace();
      if (word == "raw" ? Take("%}") || TakeClose('%') : TakeClose('%')) return true;
    }
    at_ = start;
    return false;
  }

  absl::Status ReadRaw() {
    const size_t start = at_;
    for (size_t tag; (tag = source_.find("{%", at_)) != kNone;) {
      at_ = tag + 2;
      if (!Take("-")) Take("+");
      if (!TakeLoneWord("endraw")) continue;
      const size_t end = std::exchange(at_, start);
      TakeTextAndOpening(tag);
      at_ = end;
      return absl::OkStatus();
    }
    return InvalidArgument("a raw block has no end");
  }

  absl::Status ReadTextAndTag() {
    size_t tag = at_;
    while ((tag = source_.find('{', tag)) != kNone &&
           source_.substr(tag + 1, 1).find_first_of("{%#") == kNone) {
      ++tag;
    }
    if (tag == kNone) {
      Emit(Type::kText, source_.substr(std::exchange(at_, source_.size())));
      return absl::OkStatus();
    }
    const char kind = source_[tag + 1];
    TakeTextAndOpening(tag);
    if (kind == '%' && TakeLoneWord("raw")) return ReadRaw();
    if (kind != '#') return ReadTag(kind);
    while (!TakeClose('#')) {
      if (at_ == source_.size()) return InvalidArgument("a comment has no end");
      ++at_;
    }
    return absl::OkStatus();
  }

  absl::Status ReadTag(char kind) {
    Emit(kind == '{' ? Type::kOpenPrint : Type::kOpenBlock, "");
    int open_braces = 0;
    for (SkipSpace(); open_braces > 0 || !TakeClose(kind); SkipSpace()) {
      if (at_ == source_.size()) return InvalidArgument("a tag has no end");
      open_braces += Peek() == '{' ? 1 : Peek() == '}' ? -1 : 0;
      RETURN_IF_ERROR(ReadToken());
    }
    Emit(Type::kClose, "");
    return absl::OkStatus();
  }

  absl::Status ReadToken() {
    const size_t start = at_;
    Type type = Type::kSymbol;
    if (Peek() == '"' || Peek() == '\'') return ReadString();
    if (absl::ascii_isdigit(Peek())) {
      type = Type::kNumber;
      SkipNumber();
    } else if (absl::ascii_isalpha(Peek()) || Peek() == '_') {
      type = Type::kName;
      while (absl::ascii_isalnum(Peek()) || Peek() == '_') ++at_;
    } else if (!Take("==") && !Take("!=") && !Take("<=") && !Take(">=") && !Take("//") &&
               !Take("**")) {
      at_ = NextCharacter(source_, at_);
    }
    Emit(type, source_.substr(start, at_ - start));
    return absl::OkStatus();
  }

  void SkipNumber() {
    const auto skip_digits_after = [&](size_t prefix) {
      if (!absl::ascii_isdigit(Peek(prefix))) return;
      for (at_ += prefix; absl::ascii_isdigit(Peek()) || Peek() == '_';) ++at_;
    };
    const bool is_index = source_[at_ - 1] == '.';  // As in rows.0.1.
    skip_digits_after(0);
    if (is_index) return;
    if (Peek() == '.') skip_digits_after(1);
    if (Peek() == 'e' || Peek() == 'E') skip_digits_after(Peek(1) == '-' || Peek(1) == '+' ? 2 : 1);
  }

  absl::Status ReadString() {
    const char quote = source_[at_++];
    std::string text;
    while (!Take({&quote, 1})) {
      if (at_ + 1 >= source_.size()) return InvalidArgument("a string has no end");
      if (Take("\\")) {
        RETURN_IF_ERROR(ReadEscape(text));
      } else {
        text += source_[at_++];
      }
    }
    Emit(Type::kString, text);
    return absl::OkStatus();
  }

  absl::Status ReadEscape(std::string& text) {
    const char letter = Peek();
    const bool octal = letter >= '0' && letter <= '7';
    const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (const size_t i = std::string_view("\\'\"abfnrtv").find(letter); i != kNone) {
      text += "\\'\"\a\b\f\n\r\t\v"[i];
      ++at_;
    } else if (octal || width > 0) {
      at_ += octal ? 0 : 1;
      const std::string_view digits = source_.substr(at_, octal ? 3 : width);
      uint32_t code = 0;
      const size_t used =
          std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr - digits.begin();
      if (used < width || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
        return InvalidArgument("a string has a bad \\%c escape", letter);
      }
      text += ToUtf8(code);
      at_ += used;
    } else if (!Take("\n")) {
      text += '\\';
    }
    return absl::OkStatus();
  }

  std::string_view source_;
  size_t at_ = 0;
  size_t counted_ = 0;  // Where line_ was last brought up to.
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

absl::StatusOr<std::vector<Token>> Lex(std::string_view source) {
  RETURN_IF_ERROR(CheckUtf8(source));
  std::string text = absl::StrReplaceAll(std::string(source), {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).Run();
}

}  // namespace parley::jinja
