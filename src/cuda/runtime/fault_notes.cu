// Each device's note of a bad value, and the error that it becomes.

#include <map>
#include <mutex>
#include <string>

#include "cuda/runtime/fault_notes.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {
namespace {

__device__ FaultNote device_note;

std::mutex notes_mutex;
std::map<int, FaultNote*> notes;  // by device

// The first # stands for the note's place, and the second for its value.
const char* wording_of(Fault fault) {
  switch (fault) {
    case Fault::kSequenceLength: return "sequence # has # new tokens, but needs from 0 to all the tokens";
    case Fault::kTokenTotal: return "there are # tokens, but the sequences' new tokens sum to #";
    case Fault::kPlannedLength: return "query_lens[#] is #, but needs to be what the plan was made for";
    case Fault::kContextLength:
      return "context_lens[#] is #, but needs to be from 0 to max_context_len, and to what block_tables has "
             "room for";
    case Fault::kMaskWidth: return "context_lens[#] is #, but needs a mask that covers as many keys";
    case Fault::kBlockId: return "block_tables[#] holds #, but needs one of the cache's pages";
    case Fault::kQueryPosition: return "query_positions[#] is #, but needs to be within 2147483647 of 0";
    case Fault::kIndex: return "indices[#] holds #, but needs one of its sequence's positions, or -1";
    case Fault::kSlot: return "slots[#] is #, but needs to be one of the cache's slots, or negative to skip";
    case Fault::kResidualPage:
      return "residual_pages[#] is #, but needs to be one of the pages of key_residuals, or -1";
    case Fault::kSharedResiduals:
      return "residual_pages[#] is #, but needs to differ from that of every other page that is written";
    case Fault::kScale: return "the scale of head #, channel # needs to be finite and not zero";
    case Fault::kZero: return "the zero point of head #, channel # needs to be finite";
    case Fault::kQueryScale: return "query_scale for head # needs to be finite";
    case Fault::kProbabilityScale: return "probability_scale[#] needs to be above 0 and at most 127";
    case Fault::kWindow: return "windows[#] holds #, but needs at least 0";
    case Fault::kMergeStart:
      return "merge_starts[#] holds #, but needs to keep its window within the tokens, or be -1";
    case Fault::kFirstSlot:
      return "first_slots[#] holds #, but needs to leave room for its tokens in the cache";
    case Fault::kSlotCollision: return "first_slots[#] holds #, but needs slots that no other head takes";
    case Fault::kSequenceStart:
      return "sequence_starts[#] is #, but they need to rise from 0 to the number of tokens";
    case Fault::kQueryStart:
      return "cu_seqlens_q[#] is #, but they need to rise from 0 to the tokens of query";
    case Fault::kKeyStart: return "cu_seqlens_k[#] is #, but they need to rise from 0 to the tokens of key";
    case Fault::kPlannedStart: return "cu_seqlens_q[#] is #, but needs to be what the plan was made for";
    case Fault::kPackedMaskWidth: return "mask covers # keys, but needs to cover a sequence's #";
    case Fault::kPackedMaskHeight: return "mask covers # queries, but needs to cover a sequence's #";
    case Fault::kNone: break;
  }
  return "";
}

[[noreturn]] void raise(const FaultNote& note) {
  std::string message = wording_of(static_cast<Fault>(note.fault));
  for (const int64_t number : {note.place, note.value}) {
    if (const size_t at = message.find('#'); at != std::string::npos)
      message.replace(at, 1, std::to_string(number));
  }
  // A kernel that another thread has queued meanwhile may be half way through its note.
  detail::Checker(note.op != nullptr ? note.op : "attnkit").fail(message);
}

}  // namespace

FaultNote* fault_note_of(int device, std::string_view op) {
  const std::lock_guard lock(notes_mutex);
  if (!notes.contains(device)) {
    void* address = nullptr;
    require(cudaGetSymbolAddress(&address, device_note), op);
    notes[device] = static_cast<FaultNote*>(address);
  }
  return notes[device];
}

void check_errors() {
  constexpr std::string_view kName = "check_errors";
  const auto devices = [] {
    const std::lock_guard lock(notes_mutex);
    return notes;
  }();
  for (const auto& [device, address] : devices) {
    const CurrentDevice current(device, kName);
    FaultNote note{};
    require(cudaDeviceSynchronize(), kName);
    require(cudaMemcpy(&note, address, sizeof note, cudaMemcpyDeviceToHost), kName);
    if (note.fault == 0) continue;
    require(cudaMemset(address, 0, sizeof note), kName);
    require(cudaDeviceSynchronize(), kName);  // which a memset does not wait for
    raise(note);
  }
}

}  // namespace attnkit::cuda
