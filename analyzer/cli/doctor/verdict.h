#pragma once

#include <cstdint>
#include <string>

namespace fastmon {

enum class Health : uint8_t { kFine, kLimited, kFault };

// What one of the doctor's checks found.
struct DoctorVerdict {
  std::string subject;
  Health health = Health::kFine;
  std::string finding;
  std::string remedy;  // Of each that is not fine.
};

}  // namespace fastmon
