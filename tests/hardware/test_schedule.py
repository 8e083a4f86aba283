import threading

from hardware.checks import Check
from hardware.plan import all_checks
from hardware.schedule import Room, next_to_start, run_all


def check(name, **needs):
    return Check(name, None, **needs)


def test_small_checks_run_side_by_side():
    checks, together = [check(name) for name in "abc"], threading.Barrier(3, timeout=60)
    ended = dict(
        (each.name, place) for each, place in run_all(checks, Room(3, 12), lambda _: together.wait())
    )
    assert (sorted(ended), sorted(ended.values())) == (["a", "b", "c"], [0, 1, 2])


def test_the_card_the_cores_and_a_lone_check_limit_what_runs_together():
    room, small = Room(3, 10), check("small")
    assert room.holds([small, check("pair", gpus=2)])
    assert not room.holds([small, check("three", gpus=3)])
    assert not room.holds([small, check("large", memory_gib=7)])
    assert not room.holds([small, check("timed", alone=True)])
    assert room.holds([check("huge", gpus=8, memory_gib=70)])


def test_later_checks_use_the_wait_of_a_lone_one_but_do_not_prolong_it():
    order = slow, alone, first, second = check("slow"), check("alone", alone=True), check("1"), check("2")
    room = Room(4, 80)
    assert next_to_start(order, [alone, first, second], [slow], room) is first
    assert next_to_start(order, [alone, second], [first], room) is None
    assert next_to_start(order, [alone, second], [], room) is alone
    assert next_to_start(order, [second], [alone], room) is None


def test_the_main_job_is_first_and_the_risky_paths_precede_the_measurements():
    names = [each.name for each in all_checks(rounds=2)]
    assert names[0] == "example" and len(names) == len(set(names))
    assert names.index("nearly-full") < names.index("overhead") < names.index("adamw-plain")
