"""Whole-number arithmetic for planning tiles and vectors."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return a + -a % b


def power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() - 1
