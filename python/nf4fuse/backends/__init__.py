"""What the kernels are asked to do, and the three back ends that do it: cpu, Triton, reference."""

from .choice import Backend, check_name, choose, describe, find, find_unchecked, is_on_trial

__all__ = ["Backend", "check_name", "choose", "describe", "find", "find_unchecked", "is_on_trial"]
