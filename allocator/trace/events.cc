#include "aliquot/allocator/events.h"

namespace aliquot {

std::string_view Describe(Reason reason) {
  switch (reason) {
    case Reason::kNone:
      return "";
    case Reason::kSwitchedOff:
      return "sharing is switched off";
    case Reason::kNotDeclared:
      return "the kernel does not declare this pair";
    case Reason::kTypeDiffers:
      return "the element types differ";
    case Reason::kSizeDiffers:
      return "the sizes differ";
    case Reason::kLayoutDiffers:
      return "the layouts differ";
    case Reason::kEmpty:
      return "it is empty";
    case Reason::kReadOnly:
      return "it is a feed, a constant or borrowed memory";
    case Reason::kReadLater:
      return "a later node or the caller reads it";
    case Reason::kGivenTwice:
      return "the node reads it through another input too";
    case Reason::kOtherHandle:
      return "another handle holds its buffer";
    case Reason::kOverlapsLiveView:
      return "a live view overlaps it";
    case Reason::kNotPlanned:
      return "the plan puts the output elsewhere";
    case Reason::kNotContiguous:
      return "the parts are not contiguous in memory";
    case Reason::kSplitsBlock:
      return "the channels do not fall on whole blocks";
    case Reason::kPlacedElsewhere:
      return "it already lies elsewhere";
    case Reason::kRangeTaken:
      return "a live tensor is in the way";
    case Reason::kShapeUnknown:
      return "a shape depends on values";
    case Reason::kRepeatedOutput:
      return "another output has the same storage";
    case Reason::kPartOfLarger:
      return "it is part of a larger block";
  }
  return "an unknown reason";
}

}  // namespace aliquot
