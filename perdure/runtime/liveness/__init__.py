"""Knowing which workers live, and freeing the work of those that do not.

All of this is about time. A wrong guess that a worker is lost never repeats an effect, since fences
and claims do not depend on it.
"""
