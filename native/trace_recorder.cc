// A bounded, thread-safe log of what happened to each request, dumped as Chrome trace events.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace shardserve {
namespace {

namespace ffi = tvm::ffi;

constexpr std::string_view kStart = "start ";
constexpr std::string_view kFinish = "finish ";

// The events of one request.
struct Lane {
  struct Tally {
    int64_t count = 0;
    int64_t last_index = -1;
  };

  std::string request_id;
  int64_t first_index;
  int64_t kept = 0;
  int64_t last_past_index = -1;
  int64_t past_clock = 0;
  std::map<std::string, Tally, std::less<>> tallies;
};

struct Event {
  std::shared_ptr<Lane> lane;
  const std::string* text;  // a key of the lane's tallies
  int64_t repeat;
  int64_t microseconds;
  int64_t start_index;  // of the event that this one finishes, or -1
};

template <typename Clock>
int64_t Nanoseconds() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// The event that this one finishes, if any.
std::string StartOf(const std::string& text) {
  return text.starts_with(kFinish) ? std::string(kStart) + text.substr(kFinish.size()) : "";
}

std::string Quoted(const std::string& text) { return ffi::json::Stringify(ffi::String(text)); }

std::string ToJson(const Event& event) {
  std::string_view name = *event.text;
  const char* phase = "i";
  if (name.starts_with(kStart)) {
    phase = "B";
    name.remove_prefix(kStart.size());
  } else if (name.starts_with(kFinish)) {
    phase = "E";
    name.remove_prefix(kFinish.size());
  }
  return "{\"name\":" + Quoted(std::string(name) + " (" + std::to_string(event.repeat) + ")") + ",\"ph\":\"" + phase +
         "\",\"ts\":" + std::to_string(event.microseconds) + ",\"pid\":1,\"tid\":" + Quoted(event.lane->request_id) +
         "}";
}

class EventTraceRecorder : public ffi::Object {
 public:
  explicit EventTraceRecorder(int64_t capacity) : capacity_(capacity) {
    TVM_FFI_CHECK(capacity > 0, ValueError) << "a recorder needs room for at least one event";
  }

  void AddEvent(const ffi::Array<ffi::String>& request_ids, const std::string& text) {
    const std::string start = StartOf(text);
    std::lock_guard lock(mutex_);
    // Wall time lets processes share a timeline. It is never allowed to run backwards.
    clock_ = std::max(clock_, Nanoseconds<std::chrono::system_clock>() / 1000);
    for (const ffi::String& id : request_ids) Append(LaneOf({id.data(), id.size()}), text, start, clock_);
    DropExcess();
  }

  // Takes its time from the monotonic clock. The ids are parted by zero bytes, and a repeated one counts once.
  void AddPastEvent(const std::string& request_ids, const std::string& text, int64_t at) {
    const int64_t ago = Nanoseconds<std::chrono::steady_clock>() - at;
    const int64_t microseconds = (Nanoseconds<std::chrono::system_clock>() - ago) / 1000;
    const std::string start = StartOf(text);
    std::lock_guard lock(mutex_);
    const int64_t first_index = NextIndex();
    for (const auto id : std::views::split(request_ids, '\0')) {
      const std::shared_ptr<Lane>& lane = LaneOf({id.begin(), id.end()});
      if (lane->last_past_index >= first_index) continue;
      lane->last_past_index = NextIndex();
      lane->past_clock = std::max(lane->past_clock, microseconds);
      Append(lane, text, start, lane->past_clock);
    }
    DropExcess();
  }

  ffi::String DumpJson() {
    std::vector<Event> events = WholeEvents();
    std::ranges::stable_sort(events, {},
                             [](const Event& e) { return std::pair(e.lane->first_index, e.microseconds); });
    std::string json = "[";
    for (const Event& event : events) {
      if (json.size() > 1) json += ',';
      json += ToJson(event);
    }
    return json + "]";
  }

  // A JSON list of [request id, start, finish] for the finished spans of one name, which may not nest in each other.
  ffi::String SpansJson(const std::string& name, const std::string& id_prefix, int64_t since_microseconds) {
    const std::string finish = std::string(kFinish) + name;
    std::vector<std::pair<Event, int64_t>> found;
    {
      std::lock_guard lock(mutex_);
      for (const Event& event : events_) {
        if (event.microseconds < since_microseconds) continue;
        if (event.start_index >= dropped_ && *event.text == finish && event.lane->request_id.starts_with(id_prefix)) {
          found.emplace_back(event, events_[event.start_index - dropped_].microseconds);
        }
      }
    }
    std::string json = "[";
    for (const auto& [event, start] : found) {
      if (json.size() > 1) json += ',';
      json += "[" + Quoted(event.lane->request_id) + "," + std::to_string(start) + "," +
              std::to_string(event.microseconds) + "]";
    }
    return json + "]";
  }

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("shardserve.EventTraceRecorder", EventTraceRecorder, ffi::Object);

 private:
  int64_t NextIndex() const { return dropped_ + std::ssize(events_); }

  const std::shared_ptr<Lane>& LaneOf(std::string_view request_id) {
    if (const auto found = lanes_.find(request_id); found != lanes_.end()) return found->second;
    const auto lane = std::make_shared<Lane>(Lane{std::string(request_id), NextIndex()});
    return lanes_[lane->request_id] = lane;
  }

  void Append(const std::shared_ptr<Lane>& lane, const std::string& text, const std::string& start, int64_t time) {
    const auto opened = start.empty() ? lane->tallies.end() : lane->tallies.find(start);
    const int64_t start_index = opened == lane->tallies.end() ? -1 : opened->second.last_index;
    auto& [key, tally] = *lane->tallies.try_emplace(text).first;
    tally.last_index = NextIndex();
    events_.push_back({lane, &key, tally.count++, time, start_index});
    ++lane->kept;
  }

  void DropExcess() {
    for (; std::ssize(events_) > capacity_; ++dropped_) {
      Lane& lane = *events_.front().lane;
      if (--lane.kept == 0) lanes_.erase(lane.request_id);
      events_.pop_front();
    }
  }

  // Leaves out each finish whose start has been dropped. A copy, so that formatting holds up no writer.
  std::vector<Event> WholeEvents() {
    std::lock_guard lock(mutex_);
    std::vector<Event> whole;
    std::copy_if(events_.begin(), events_.end(), std::back_inserter(whole), [this](const Event& event) {
      return !event.text->starts_with(kFinish) || event.start_index >= dropped_;
    });
    return whole;
  }

  const int64_t capacity_;
  std::mutex mutex_;
  std::deque<Event> events_;
  std::unordered_map<std::string_view, std::shared_ptr<Lane>> lanes_;  // each key is in its lane
  int64_t dropped_ = 0;
  int64_t clock_ = 0;
};

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<EventTraceRecorder>()
      .def(ffi::reflection::init<int64_t>())
      .def("_add_event", &EventTraceRecorder::AddEvent)
      .def("_add_past_event", &EventTraceRecorder::AddPastEvent)
      .def("_dump_json", &EventTraceRecorder::DumpJson)
      .def("_spans_json", &EventTraceRecorder::SpansJson);
}

}  // namespace shardserve
