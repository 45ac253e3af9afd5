// The opcodes of Python's pickle that make plain data. The names are those of `pickletools`.
#include <algorithm>

#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/import/document.h"

namespace aliquot::tools::trace {
namespace {

enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kInst = 'i',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2,
  kTuple3,
  kNewTrue,
  kNewFalse,
  kLong1,
  kShortBinUnicode = 0x8c,
  kBinUnicode8,
  kBinBytes8,
  kEmptySet,
  kAddItems,
  kFrozenSet,
  kStackGlobal = 0x93,
  kMemoize,
  kFrame,
};

// After an error each method does something harmless, and the loop stops.
class Unpickler {
 public:
  explicit Unpickler(std::string_view bytes) : size_(bytes.size()), rest_(bytes) {}

  absl::StatusOr<Document> Run() && {
    while (document_.status().ok()) {
      const auto opcode = static_cast<Opcode>(Number(1));
      if (opcode == Opcode::kStop) {
        document_.SetRoot(Top());
        break;
      }
      Execute(opcode);
      if (std::max(stack_.size(), memo_.size()) > kMaxImportValues) {
        Damaged(Text("it has over ", kMaxImportValues, " values"));
      }
    }
    ALIQUOT_RETURN_IF_ERROR(document_.status());
    return std::move(document_);
  }

 private:
  void Execute(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProto:
        if (Number(1) > 5) Damaged("its protocol is newer than 5");
        return;
      case kFrame:
        Take(8);
        return;
      case kMark:
        if (marks_.size() == kMaxImportNesting) {
          document_.Fail(Invalid("it is nested more than ", kMaxImportNesting, " deep"));
        }
        return marks_.push_back(stack_.size());
      case kPop:
        return stack_.resize(Last(1));
      case kPopMark:
        return stack_.resize(PopMark());
      case kNone:
        return stack_.push_back({});
      case kNewTrue:
      case kNewFalse:
        return PushInteger(opcode == kNewTrue ? 1 : 0);
      case kBinInt:
        return PushSigned(4);
      case kBinInt1:
        return PushInteger(Number(1));
      case kBinInt2:
        return PushInteger(Number(2));
      case kLong1:
        return PushSigned(Number(1));
      case kBinFloat:
        return stack_.push_back({Value::kReal, static_cast<int64_t>(__builtin_bswap64(Number(8)))});
      case kShortBinUnicode:
      case kShortBinBytes:
      case kShortBinString:
        return PushText(1);
      case kBinUnicode:
      case kBinBytes:
      case kBinString:
        return PushText(4);
      case kBinUnicode8:
      case kBinBytes8:
        return PushText(8);
      case kEmptyDict:
        return stack_.push_back(document_.NewContainer(Value::kDict));
      case kEmptyList:
      case kEmptyTuple:
      case kEmptySet:
        return PushList(Last(0));
      case kTuple1:
        return PushList(Last(1));
      case kTuple2:
        return PushList(Last(2));
      case kTuple3:
        return PushList(Last(3));
      case kTuple:
      case kFrozenSet:
        return PushList(PopMark());
      case kAppend:
        return Extend(Value::kList, Last(1));
      case kAppends:
      case kAddItems:
        return Extend(Value::kList, PopMark());
      case kSetItem:
        return Extend(Value::kDict, Last(2));
      case kSetItems:
        return Extend(Value::kDict, PopMark());
      case kMemoize:
        return Remember(memo_.size());
      case kBinPut:
        return Remember(Number(1));
      case kLongBinPut:
        return Remember(Number(4));
      case kBinGet:
        return Recall(Number(1));
      case kLongBinGet:
        return Recall(Number(4));
      case kGlobal:
      case kInst:
      case kStackGlobal:
        return document_.Fail(
            Invalid("the pickle names a class or a function. A snapshot is plain ",
                    "data, and nothing in a pickle is ever run"));
      default:
        return Damaged(
            absl::StrFormat("opcode %#x does not make plain data", static_cast<int>(opcode)));
    }
  }

  void Damaged(std::string_view cause) {
    document_.Fail(
        Invalid("the pickle cannot be read at byte ", size_ - rest_.size(), ": ", cause));
  }

  std::string_view Take(uint64_t bytes) {
    if (bytes > rest_.size()) Damaged("it is cut off");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Little-endian. Of a longer one, the low 64 bits.
  uint64_t Number(size_t bytes) {
    const std::string_view digits = Take(bytes).substr(0, 8);
    uint64_t value = 0;
    for (size_t i = digits.size(); i-- > 0;) value = value << 8 | static_cast<uint8_t>(digits[i]);
    return value;
  }

  void PushInteger(uint64_t value) {
    stack_.push_back({Value::kInteger, static_cast<int64_t>(value)});
  }

  void PushSigned(size_t bytes) {
    const bool fits = bytes <= 8 || (bytes == 9 && rest_.size() > 8 && rest_[8] == 0);
    const uint64_t value = Number(bytes);
    if (!fits) return stack_.push_back({});
    const uint64_t sign = bytes > 0 && bytes < 8 ? uint64_t{1} << (8 * bytes - 1) : 0;
    PushInteger((value ^ sign) - sign);
  }

  void PushText(size_t length_bytes) {
    stack_.push_back(document_.NewText(Take(Number(length_bytes))));
  }

  // These two give the place on the stack where an opcode's operands start.
  size_t Last(size_t count) {
    if (count + (marks_.empty() ? 0 : marks_.back()) <= stack_.size()) return stack_.size() - count;
    Damaged("an opcode lacks its operands");
    return stack_.size();
  }

  size_t PopMark() {
    if (marks_.empty()) return Last(stack_.size() + 1);
    const size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  Value Top() { return Last(1) < stack_.size() ? stack_.back() : Value(); }

  void MoveInto(Value container, size_t from) {
    document_.Append(container, std::span(stack_).subspan(from));
    stack_.resize(from);
  }

  void PushList(size_t from) {
    const Value list = document_.NewContainer(Value::kList);
    MoveInto(list, from);
    stack_.push_back(list);
  }

  void Extend(Value::Kind kind, size_t from) {
    if (from == 0 || stack_[from - 1].kind != kind ||
        (kind == Value::kDict && (stack_.size() - from) % 2 != 0)) {
      return Damaged("items are added to what cannot hold them");
    }
    MoveInto(stack_[from - 1], from);
  }

  // Writers number what they remember as they go, so that no number is far past the last.
  void Remember(size_t index) {
    if (index > size_ - rest_.size()) return Damaged("it numbers a value out of turn");
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = Top();
  }

  void Recall(size_t index) {
    if (index >= memo_.size()) return Damaged("it refers to a value that it has not made");
    stack_.push_back(memo_[index]);
  }

  size_t size_;
  std::string_view rest_;
  Document document_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::vector<Value> memo_;
};

}  // namespace

absl::StatusOr<Document> ParsePickle(std::string_view bytes) { return Unpickler(bytes).Run(); }

}  // namespace aliquot::tools::trace
