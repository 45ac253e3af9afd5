// An allocator may be called under a lock of its host's that a holder of the GIL waits for, so it
// must not take the GIL. Nor need it: a thread's frames change only while that thread runs Python,
// and they keep their code objects and names alive, none of which is ever modified.
#include "bindings/python/stacks.h"

#include <array>
#include <cstring>

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "allocator/system/fork_safe_mutex.h"
#include "allocator/trace/names.h"
#include "bindings/python/interop.h"

// Every CPython exports this, though the limited API omits it. It only reads the table of lines.
extern "C" int PyCode_Addr2Line(PyCodeObject* code, int offset);

namespace aliquot::python {
namespace {

uintptr_t WordAt(uintptr_t address) {
  uintptr_t word = 0;
  std::memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
  return word;
}

uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Where CPython keeps what a stack is made of. That differs in each version and no API gives it
// without the GIL, so the offsets are learnt once, from a call whose frames are known.
struct FrameLayout {
  static constexpr size_t kType = sizeof(Py_ssize_t);  // In any object.
  static constexpr uintptr_t kTagBits = 7;             // Of references in frames, since 3.14.

  uintptr_t Innermost(uintptr_t thread) const {
    const uintptr_t word = WordAt(thread + current);
    return current_in_c_frame ? WordAt(word + *current_in_c_frame) : word;
  }

  size_t current = 0;                        // In a thread's state.
  std::optional<size_t> current_in_c_frame;  // Before 3.13, `current` leads to the C stack first.
  size_t code = 0;                           // These three in a frame.
  size_t caller = 0;
  size_t instruction = 0;
  size_t file = 0;  // These four in a code object.
  size_t function = 0;
  size_t lines = 0;
  size_t bytecode = 0;
  uintptr_t code_type = 0;
};

// Set once, and never destroyed, like all else here: tensors may outlive the interpreter.
std::atomic<const FrameLayout*> frame_layout = nullptr;

// The offset of the first of `words` words from `start` that holds `value`.
std::optional<size_t> FindWord(uintptr_t start, size_t words, uintptr_t value, uintptr_t tags = 0) {
  for (size_t offset = 0; offset < words * sizeof value; offset += sizeof value) {
    if ((WordAt(start + offset) & ~tags) == value) return offset;
  }
  return std::nullopt;
}

bool FindCurrentFrame(uintptr_t frame, FrameLayout& layout) {
  constexpr size_t kWords = 16;
  const uintptr_t thread = AddressOf(PyThreadState_Get());
  if (const std::optional<size_t> offset = FindWord(thread, kWords, frame)) {
    layout.current = *offset;
    return true;
  }
  // The evaluation loop that called us lies a little above us on the C stack.
  constexpr uintptr_t kReach = 64 << 10;
  const uintptr_t here = AddressOf(__builtin_frame_address(0));
  for (size_t offset = 0; offset < kWords * sizeof thread; offset += sizeof thread) {
    const uintptr_t word = WordAt(thread + offset);
    if (word - here >= kReach) continue;
    layout.current = offset;
    layout.current_in_c_frame = FindWord(word, 2, frame);
    if (layout.current_in_c_frame) return true;
  }
  return false;
}

// Python calls this from two frames deep.
Object LearnFrameLayout(PyObject*) {
  const auto attribute = [](const Object& object, const char* name) {
    return Own(PyObject_GetAttrString(object.get(), name));
  };
  // A frame object starts with its `f_back`, and then points to the interpreter's own frame.
  const auto inside = [](const Object& object) {
    return WordAt(AddressOf(object.get()) + sizeof(PyObject) + sizeof(void*));
  };
  const Object inner(Py_NewRef(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
  const Object code = attribute(inner, "f_code");
  const Object code_type = Own(PyObject_Type(code.get()));
  FrameLayout layout;
  layout.code_type = AddressOf(code_type.get());
  layout.bytecode = ToInt(attribute(code_type, "__basicsize__").get());
  bool found = FindCurrentFrame(inside(inner), layout);
  const auto take = [&](size_t& offset, std::optional<size_t> place) {
    found = found && place.has_value();
    offset = place.value_or(0);
  };
  if (!found) return None();
  constexpr size_t kFrameWords = 10;
  const uintptr_t start = AddressOf(code.get());
  const uintptr_t instruction = start + layout.bytecode + ToInt(attribute(inner, "f_lasti").get());
  take(layout.code, FindWord(inside(inner), kFrameWords, start, FrameLayout::kTagBits));
  take(layout.caller, FindWord(inside(inner), kFrameWords, inside(attribute(inner, "f_back"))));
  take(layout.instruction, FindWord(inside(inner), kFrameWords, instruction));
  const auto member = [&](const char* name) {
    return FindWord(start, layout.bytecode / sizeof start, AddressOf(attribute(code, name).get()));
  };
  take(layout.file, member("co_filename"));
  take(layout.function, member("co_qualname"));
  take(layout.lines, member("co_linetable"));
  if (found) frame_layout = new FrameLayout(layout);
  return None();
}

// Python's own conversion may allocate, which needs the GIL. A lone surrogate stands for a byte of
// a file's name.
std::string Utf8Of(uintptr_t address) {
  auto* const text = reinterpret_cast<PyObject*>(address);
  std::string bytes;
  for (Py_ssize_t i = 0; i < PyUnicode_GetLength(text); ++i) {
    const Py_UCS4 code = PyUnicode_ReadChar(text, i);
    if (code < 0x80 || (code >= 0xdc80 && code < 0xdd00)) {
      bytes += static_cast<char>(code);
      continue;
    }
    int rest = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    bytes += static_cast<char>(0xff80 >> rest | code >> 6 * rest);
    while (rest-- > 0) bytes += static_cast<char>(0x80 | (code >> 6 * rest & 0x3f));
  }
  return bytes;
}

// The lines that have been seen, each decoded once.
class KnownLines {
 public:
  struct Line {
    StackFrame frame;
    bool hidden = false;
    bool installed = false;
  };

  static KnownLines& Get() {
    static auto* const lines = new KnownLines;
    return *lines;
  }

  void Hide(std::string prefix) {
    const internal::Lock lock(mutex_);
    hidden_prefix_ = std::move(prefix);
  }

  // Visits the calling thread's lines from the innermost, until `visit` returns false.
  template <typename Visit>
  void Walk(Visit visit) {
    const FrameLayout* layout = frame_layout.load(std::memory_order_acquire);
    if (layout == nullptr || Py_IsInitialized() == 0) return;
    const uintptr_t thread = AddressOf(PyGILState_GetThisThreadState());
    if (thread == 0) return;
    const internal::Lock lock(mutex_);
    for (uintptr_t frame = layout->Innermost(thread); frame != 0;
         frame = WordAt(frame + layout->caller)) {
      // The frames by which C enters the interpreter have no code, or a stand-in.
      const uintptr_t code = WordAt(frame + layout->code) & ~FrameLayout::kTagBits;
      if (code == 0 || WordAt(code + FrameLayout::kType) != layout->code_type) continue;
      const Line& line = Find(*layout, code, WordAt(frame + layout->instruction));
      if (!line.hidden && !visit(line)) return;
    }
  }

 private:
  static constexpr size_t kMaxInstructions = 100'000;

  const Line& Find(const FrameLayout& layout, uintptr_t code, uintptr_t instruction)
      ALIQUOT_REQUIRES(mutex_) {
    // No reference can be taken, so the code may go and its address be used again. Its members
    // tell the newcomer from it.
    const std::array<uintptr_t, 4> key = {instruction, WordAt(code + layout.file),
                                          WordAt(code + layout.function),
                                          WordAt(code + layout.lines)};
    if (const auto known = by_instruction_.find(key); known != by_instruction_.end()) {
      return *known->second;
    }
    if (by_instruction_.size() == kMaxInstructions) by_instruction_.clear();
    const auto offset = static_cast<int>(instruction - code - layout.bytecode);
    const int number = PyCode_Addr2Line(reinterpret_cast<PyCodeObject*>(code), offset);
    auto& [name, line] = *lines_.try_emplace({Utf8Of(key[1]), Utf8Of(key[2]), number}).first;
    if (const std::string& file = std::get<0>(name); line.frame.file.empty()) {
      line = {{file, std::get<1>(name), number},
              file.starts_with(hidden_prefix_) || file.starts_with("<frozen ") || file == "<shim>",
              internal::trace::IsInstalled(file)};
    }
    return *(by_instruction_[key] = &line);
  }

  internal::ForkSafeMutex mutex_;
  std::string hidden_prefix_ ALIQUOT_GUARDED_BY(mutex_);
  absl::node_hash_map<std::tuple<std::string, std::string, int>, Line> lines_
      ALIQUOT_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::array<uintptr_t, 4>, const Line*> by_instruction_
      ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace

void HideFramesFrom(std::string prefix) {
  KnownLines::Get().Hide(std::move(prefix));
  if (frame_layout != nullptr) return;
  static PyMethodDef learn = Entry<LearnFrameLayout>("learn");
  const Object globals = Build("{sO}", "learn", Own(PyCFunction_New(&learn, nullptr)).get());
  // The qualified name of the inner function is not its plain one.
  const char* const source = "(lambda: (lambda: learn())())()";
  const Object code = Own(Py_CompileString(source, "<aliquot>", Py_eval_input));
  Own(PyEval_EvalCode(code.get(), globals.get(), globals.get()));
}

Stack CurrentStack(size_t depth) {
  thread_local std::vector<StackFrame> frames;
  frames.clear();
  KnownLines::Get().Walk([depth](const KnownLines::Line& line) {
    frames.push_back(line.frame);
    return frames.size() < depth;
  });
  return frames;
}

const StackFrame* CurrentLine() {
  const StackFrame* found = nullptr;
  KnownLines::Get().Walk([&](const KnownLines::Line& line) {
    if (found == nullptr || !line.installed) found = &line.frame;
    return line.installed;
  });
  return found;
}

}  // namespace aliquot::python
