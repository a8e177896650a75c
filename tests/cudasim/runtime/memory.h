// Device memory and pinned host memory.
#pragma once
#include <string>

namespace cudasim {

enum class Space { kPageable, kPinned, kDevice, kInvalid };

// Invalid means freed, or partly outside an allocation.
Space space_of(const void* start, size_t bytes);

// False if something has written between this pointer's allocation and its guard pages.
bool are_margins_intact(const void* pointer);

// Says why an address cannot be used, such as "to freed memory".
std::string describe_address(const void* pointer);

}  // namespace cudasim
