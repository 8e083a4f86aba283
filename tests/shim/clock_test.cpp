#include "shim/record/clock.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <utility>

namespace fastmon::shim {
namespace {

struct MadeUpTime {
  static inline int64_t true_ns, asked, delay_ns;
  static inline double counter, ticks_per_ns;

  static void pass(int64_t ns) {
    true_ns += ns;
    counter += static_cast<double>(ns) * ticks_per_ns;
  }
  static int64_t now_ns() {
    ++asked;
    pass(std::exchange(delay_ns, 0));
    return true_ns;
  }
  static uint64_t ticks() { return static_cast<uint64_t>(counter); }
};

constexpr int kReadings = 20'000;

// Reads the clock every 10 µs or so. Gives how often it was more than a microsecond off.
int wrong_readings(const std::function<void(int reading)>& disturb) {
  MadeUpTime::true_ns = 1'800'000'000'000'000'000;
  MadeUpTime::counter = 1e12;
  MadeUpTime::ticks_per_ns = 2.6;
  MadeUpTime::asked = MadeUpTime::delay_ns = 0;
  TickingClock<MadeUpTime> clock;
  std::mt19937 random(1);
  int wrong = 0;
  for (int reading = 0; reading < kReadings; ++reading) {
    MadeUpTime::pass(static_cast<int64_t>(random() % 20'000));
    disturb(reading);
    const int64_t read_ns = clock.read_ns();
    wrong += std::abs(read_ns - MadeUpTime::true_ns) > 1000 ? 1 : 0;
  }
  return wrong;
}

TEST(TickingClock, IsRightAndSeldomAsksTheSystem) {
  EXPECT_EQ(wrong_readings([](int) {}), 0);
  EXPECT_LT(MadeUpTime::asked, kReadings / 30);
}

TEST(TickingClock, IsRightAfterPausesAndInterruptions) {
  const auto disturb = [](int reading) {
    if (reading % 1000 == 0) MadeUpTime::pass(3'600'000'000'000);
    if (reading % 300 == 0) MadeUpTime::delay_ns = 4'000'000;
  };
  EXPECT_EQ(wrong_readings(disturb), 0);
}

TEST(TickingClock, DoesNotTrustTicksThatJumpOrChangePace) {
  EXPECT_EQ(wrong_readings([](int reading) { MadeUpTime::counter += reading % 400 == 0 ? -1e9 : 0; }), 0);
  EXPECT_EQ(wrong_readings([](int reading) { MadeUpTime::ticks_per_ns = 1 + reading / 1e4; }), 0);
}

TEST(TickingClock, FollowsAClockThatIsSetWithinAMillisecond) {
  EXPECT_LT(wrong_readings([](int reading) { MadeUpTime::true_ns -= reading == 5000 ? 1'000'000'000 : 0; }),
            100);
}

}  // namespace
}  // namespace fastmon::shim
